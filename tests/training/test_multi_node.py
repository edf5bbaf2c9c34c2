"""Two machines over loopback, of which one dies. The command is then run again."""

import re
import shutil

import pytest
import soundfile
import torch
from safetensors.torch import load_file

from lace_hf.data.token_sets import read_tokens
from lace_hf.training.record import checkpoint_steps
from tests.helpers.corpora import tokenize
from tests.helpers.launching import CONFIGS, from_scratch, launch, launched, small_codec_run
from tests.helpers.signals import speech
from tests.helpers.train_and_save_state import learn_once

pytestmark = pytest.mark.launch


def lose_a_machine(command, is_time):
    with launched(*command, processes=2) as (first, second):
        second.run_until(is_time)
        second.kill()
        first.finish(succeeds=False)


def test_tokenize_gives_the_rows_of_one_unbroken_process(corpus, tmp_path):
    shutil.copytree(corpus / "codec", tmp_path / "codec")
    (tmp_path / "audio").mkdir()
    for index in range(150):
        soundfile.write(tmp_path / f"audio/{index:03}.wav", speech(24_000 - 50 * index, 500 * index), 24_000)
    (tmp_path / "audio/077.wav").write_text("not audio")
    flags = "--clips-per-file 4 --batch-size 2"
    command = f"-m lace_hf tokenize {tmp_path}/audio {tmp_path}/two --model {tmp_path}/codec {flags}".split()

    with launched(*command, processes=2) as (first, second):
        second.run_until((tmp_path / "two/data/train-00001.parquet").exists)
        second.kill()
        # Its launcher would then wait five minutes for the other one.
        first.run_until(lambda: "clips in this shard" in first.printed())
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("two/data/train*")}
    assert 19 < len(done) < 38, "the first machine finishes its own share"
    (tmp_path / "two/data/.lace-partial-x").mkdir()
    printed = launch(*command, processes=2)
    assert sum(map(int, re.findall(r"(\d+) clips in this shard", printed))) == 149
    assert printed.count("clip 077 is left out") == 1
    assert "It is whole" in printed
    assert sum(path.stat().st_mtime_ns != written for path, written in done.items()) <= 1, "that of the bad clip"
    assert len(list(tmp_path.glob("two/data/train*"))) == 38
    alone = tokenize(tmp_path, tmp_path / "one", flags)
    assert read_tokens(tmp_path / "two")[0].to_list() == read_tokens(alone)[0].to_list()


def test_training_resumes_into_the_unbroken_run_and_the_machines_stay_identical(openslr, tmp_path):
    run = tmp_path / "run"
    arguments = [CONFIGS / "lace-encodec.yaml", *small_codec_run(openslr, run), *from_scratch("seanet")]
    # Fresh codebooks are dead, so codes are revived throughout, while each process samples a depth of its own.
    arguments += ["accumulation=2", "draw.depths=[1,2,4]", "save_every=4"]
    lose_a_machine(["training/train_codec.py", *arguments], (run / "checkpoint-8").exists)

    # The last checkpoint shows where the unbroken run went from the one before it.
    before, last = checkpoint_steps(run)[-2:]
    unbroken = (run / f"checkpoint-{last}").rename(tmp_path / "unbroken")
    printed = launch("tests/helpers/train_and_save_state.py", *arguments, f"steps={last}", processes=2)
    assert printed.count(f"Resuming from {run}/checkpoint-{before}") >= 1
    first, second = (torch.load(run / f"process-{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(dict(first["task"]), load_file(unbroken / "model.safetensors"), atol=0, rtol=0)
    assert len(first["task"]["codec.backbone.codebooks.3.embed"].unique(dim=0)) == 32
    torch.testing.assert_close(first["halves"], learn_once(slice(None)))
