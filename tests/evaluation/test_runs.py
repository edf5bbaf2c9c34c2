"""Whole runs of `evaluate` and `reproduce`: their files, bad clips, batches and processes."""

import json

import numpy as np
import pytest
import soundfile

from lace_hf.cli.main import run
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import MetricModels
from lace_hf.evaluation.runner import Evaluator
from lace_hf.evaluation.systems import Codec
from tests.helpers.launching import launch
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec


@pytest.fixture
def data(tmp_path):
    """Two speakers with three clips each, of several lengths."""
    for index, length in enumerate([20_000, 14_000, 21_000, 15_000, 50_000, 14_500]):
        (folder := tmp_path / "data" / "ab"[index // 3]).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{index}.wav", speech(length, 20_000 * index + 6000), 24_000)
    return tmp_path / "data"


@pytest.fixture
def flags(tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "tiny")
    return ["--model", str(tmp_path / "tiny"), "--metrics", "stoi"]


@pytest.fixture
def evaluate(data, flags):
    def evaluate(output, *more):
        run(["evaluate", str(data), *flags, "--json", str(output), *more])
        return json.loads(output.read_text())

    return evaluate


@pytest.fixture
def batches(monkeypatch):
    """The ids of each batch that a codec is given."""
    seen = []
    real = Codec.round_trip
    monkeypatch.setattr(
        Codec, "round_trip", lambda self, clips: seen.append([c.id for c in clips]) or real(self, clips)
    )
    return seen


def timeless(results):
    return {name: metric for name, metric in results["metrics"].items() if name != "rtf"}


def cut_short(journal):
    journal.write_text(journal.read_text()[:-20])


def test_a_run_resumes_and_never_mixes_setups(evaluate, batches, data, tmp_path):
    output = tmp_path / "out.json"
    expected = timeless(evaluate(output))
    cut_short(tmp_path / "out.clips.jsonl")
    assert timeless(evaluate(output)) == expected
    soundfile.write(data / "a/0.wav", speech(20_000, 0), 24_000)
    assert timeless(evaluate(output)) != expected
    assert batches[6:] == [["b/5"], ["a/0"]]
    for name in ("out.clips.jsonl", "out.json"):
        with pytest.raises(SystemExit, match=r"another setup, which differs in system\.options\.num_quantizers"):
            evaluate(output, "--num-quantizers", "2")
        (tmp_path / name).rename(tmp_path / f"old-{name}")
    assert (
        evaluate(tmp_path / "old-out.json", "--num-quantizers=2", "-f")["setup"]["system"]["options"]["num_quantizers"]
        == 2
    )


def test_a_forced_run_that_is_interrupted_resumes(evaluate, monkeypatch, tmp_path):
    evaluate(tmp_path / "out.json", "--limit=1")
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "_score", lambda *_: exit(1))
        with pytest.raises(SystemExit):
            evaluate(tmp_path / "out.json", "--limit=2", "--force")
    assert evaluate(tmp_path / "out.json", "--limit=2")["metrics"]["stoi"]["clips"] == 2


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_only_earlier_results_are_ever_replaced(evaluate, data, tmp_path, force):
    evaluate(tmp_path / "res.json", "--limit=1")
    (tmp_path / "res.md").write_text("My notes.")
    (tmp_path / "mine.clips.jsonl").write_text('{"my": "clips"}')
    (tmp_path / "link.json").symlink_to(data / "a/0.wav")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("res.md", "mine.json", "link.json", "data/a/0.wav", "tiny/config.json", "res.clips.jsonl"):
        with pytest.raises(SystemExit, match="is not from `lace evaluate`"):
            evaluate(tmp_path / name, "--limit=1", *force)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("name", ["data/a/0.wav", "tiny/model.safetensors"])
def test_reproduce_never_replaces_an_input(data, flags, tmp_path, name):
    (tmp_path / "figure4.png").symlink_to(tmp_path / name)
    with pytest.raises(SystemExit, match="is an input too"):
        run(["reproduce", "figure4", str(data), str(tmp_path), *flags, "--force"])


def test_bad_clips_are_listed_and_skipped(evaluate, data, flags, tmp_path, capsys):
    expected = timeless(evaluate(tmp_path / "good.json"))
    names = [path.relative_to(data) for path in sorted(data.glob("*/*"))]
    (data / "<b>.wav").write_text("not audio")
    soundfile.write(data / "nan.wav", np.full(9000, np.nan), 24_000, "FLOAT")
    soundfile.write(data / "empty.wav", np.zeros(0), 24_000)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/far.wav").write_text("not audio")
    bad = ["<b>.wav", "nan.wav", "empty.wav", tmp_path / "elsewhere/far.wav"]
    (data / "metadata.csv").write_text("\n".join(map(str, ["file_name", *bad, *names])))
    results = evaluate(tmp_path / "out.json")
    assert timeless(results) == expected
    assert [clip["id"] for clip in results["passed_over"]] == ["<b>", "nan", "empty", "far"]
    printed = capsys.readouterr()
    published = printed.out + json.dumps(results) + (tmp_path / "out.clips.jsonl").read_text()
    assert r"Skipped 4 of them: \<b\> (unreadable)" in published
    assert str(tmp_path) not in published
    assert "elsewhere" not in published
    assert "elsewhere/far.wav" in printed.err
    run(["reproduce", "figure4", str(data), str(tmp_path), *flags])
    for command in (["evaluate", str(data)], ["reproduce", "figure5", str(data), str(tmp_path)]):
        with pytest.raises(SystemExit, match="None of the clips"):
            run([*command, *flags, "--limit=1"])


def test_batches_have_like_lengths_and_resume_to_the_same_scores(evaluate, batches, tmp_path, capsys):
    results = evaluate(tmp_path / "out.json", "--batch-size=3")
    assert batches == [["a/1", "b/5", "b/3"], ["a/0", "a/2"], ["b/4"]]
    assert "coded in batches" in capsys.readouterr().out
    journal = tmp_path / "out.clips.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:5]))
    assert timeless(evaluate(tmp_path / "out.json", "--batch-size=3")) == timeless(results)
    assert batches[3:] == batches[1:3]
    with pytest.raises(SystemExit, match=r"differs in system\.batch_size"):
        evaluate(tmp_path / "out.json")
    exact = timeless(evaluate(tmp_path / "exact.json"))
    assert results["metrics"]["bitrate"]["value"] == pytest.approx(exact["bitrate"]["value"])
    assert results["metrics"]["stoi"]["value"] == pytest.approx(exact["stoi"]["value"], abs=0.02)


def test_a_clip_that_the_codec_refuses_fails_alone(tiny, data):
    clips = list(Corpus(data).clips(24_000))[:2]
    good, bad = Codec(tiny, {}).round_trip([clips[0], clips[1]._replace(audio=clips[1].audio * np.float32(3e38))])
    assert (good.failure, len(good.audio[0][1])) == (None, 20_000)
    assert bad.failure


def test_results_from_another_kind_of_device_or_noise_substitution_are_not_resumed(tiny, data, tmp_path):
    Evaluator(Corpus(data, limit=1), [], MetricModels(device="cuda:1")).run(Codec(tiny, {}), tmp_path / "out.json")
    with pytest.raises(FileExistsError, match=r"differs in system\.texture, device"):
        Evaluator(Corpus(data, limit=1), [], MetricModels()).run(
            Codec(tiny_codec(texture=1), {}), tmp_path / "out.json"
        )


@pytest.mark.launch
def test_two_processes_share_the_clips_and_one_writes(evaluate, data, flags, tmp_path):
    (data / "a/bad.wav").write_text("not audio")
    expected = evaluate(tmp_path / "alone.json")
    evaluate(tmp_path / "shared.json")
    journal = tmp_path / "shared.clips.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:2]))
    (tmp_path / "shared.json").unlink()
    printed = launch("-m", "lace_hf", "evaluate", data, *flags, "--json", tmp_path / "shared.json", processes=2)
    shared = json.loads((tmp_path / "shared.json").read_text())
    assert (timeless(shared), shared["passed_over"]) == (timeless(expected), expected["passed_over"])
    assert len(journal.read_text().splitlines()) == 1 + 6
    # The second count shows that only one process read the bad clip.
    assert printed.count("Measured on") == printed.count("Skipping clip") == 1
