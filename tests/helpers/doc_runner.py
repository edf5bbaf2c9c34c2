"""A reader of the manual, who runs a page's blocks in order, with tiny stand-ins for all that is large or remote.

The Hub is a stand-in server, so this runs in a process of its own whose environment points there.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import soundfile
import torch
from transformers import (
    Wav2Vec2Config,
    Wav2Vec2CTCTokenizer,
    Wav2Vec2FeatureExtractor,
    Wav2Vec2ForCTC,
    Wav2Vec2Processor,
)

from lace_hf.cli.main import run
from lace_hf.evaluation.listening.key import Key
from lace_hf.evaluation.listening.scores import checksum
from lace_hf.training.catalog import kind_of
from tests.helpers import ROOT
from tests.helpers.corpora import TEXTS, write_parquet
from tests.helpers.language_models import chat_tokenizer, tiny_lm
from tests.helpers.launching import fresh_accelerator
from tests.helpers.manual import blocks, command_lines, run_module, without_launcher
from tests.helpers.published import espnet_state, pack_espnet, transformers_mimi
from tests.helpers.signals import speech
from training import synthesize

_SHORT_RUN = ["steps=2", "data.workers=0", "data.validation_clips=1"]
_SMALL_CODEC_RUN = ["data.batch_size=2", "data.seconds=0.2", "data.validation_speakers=[]", "discriminator.width=0.03"]
_SMALL_TTS = ["config.hidden_size=32", "config.intermediate_size=32", "config.num_attention_heads=2"]
_SMALL_TTS += ["config.num_hidden_layers=1", "generation.max_new_tokens=20"]
_SHRUNK = {
    "finetune-tts": ["decoder.crops=2"],
    "tune-tts-decoder": ["decoder.crops=2"],
    "lace-small": ["grow_from=runs/lace-small-1/checkpoint-2/model"],
}


def stand_in_mimi():
    return transformers_mimi(upsampling_ratios=[8, 6, 5, 4], num_quantizers=32, codebook_size=2048)


def fill_hub(hub, folder):
    """Tiny versions of what the pages download, under the real names."""
    stand_in_mimi().save_pretrained(folder / "mimi")
    hub.add("kyutai/mimi", folder / "mimi")
    hub.add("espnet/libritts_dac_24k", pack_espnet(folder / "dac", "dac", espnet_state("dac")))
    hub.add("mythicinfinity/libritts", write_parquet(folder / "libritts"))
    for part in (chat_tokenizer(), tiny_lm(max_position_embeddings=256)):
        part.save_pretrained(folder / "language-model")
    hub.add("HuggingFaceTB/SmolLM2-135M-Instruct", folder / "language-model")
    _write_recognizer(folder / "recognizer")
    for size in ("base", "small", "large-v3"):
        hub.add(f"openai/whisper-{size}", folder / "recognizer")


def _write_recognizer(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    Wav2Vec2ForCTC(Wav2Vec2Config(vocab_size=6, conv_dim=[4] * 7, **sizes)).save_pretrained(folder)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "A"]
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    Wav2Vec2Processor(Wav2Vec2FeatureExtractor(), Wav2Vec2CTCTokenizer(folder / "vocab.json")).save_pretrained(folder)


def follow(page, folder):
    """Run a page in an empty folder, and return what it printed."""
    torch.set_num_threads(1)
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    names = {}
    sys.modules["ray"] = _stand_in_ray()
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        _write_own_files()
        for language, text in blocks(page):
            if language == "python":
                with fresh_accelerator():
                    exec(text, names)
            for words in command_lines(text) if language == "sh" else []:
                try:
                    _run_pipeline(words) if {"|", "<", ">"} & {*words} else _run(words)
                except (Exception, SystemExit) as error:
                    raise AssertionError(f"This failed: {' '.join(words)}\n{error!r}") from error
    return printed.getvalue()


def _stand_in_ray():
    """It runs each task at once. `benchmarks/cluster.py` uses the real one."""
    return SimpleNamespace(get=list, remote=lambda **_: lambda function: SimpleNamespace(remote=function))


def _write_own_files():
    """What the pages ask their reader to have: recordings, texts and a clone."""
    Path("training").symlink_to(ROOT / "training")
    Path("lace_hf/checkpoints").mkdir(parents=True)
    for name in ("speech.wav", "talk.mkv"):
        soundfile.write(name, speech(), 24_000, format="WAV")
    soundfile.write("call.wav", speech(8000), 8000)
    for folder in map(Path, ("recordings", "my-clips", "SPEECH")):
        folder.mkdir()
        for index in range(3):
            soundfile.write(folder / f"{index}.wav", speech(30_000, 6000 + 30_000 * index), 24_000)
        lines = [f'{index}.wav,"{text}"' for index, text in enumerate(TEXTS[:3])]
        (folder / "metadata.csv").write_text("\n".join(["file_name,text", *lines]))
    Path("dialogue").mkdir()
    soundfile.write("dialogue/call.wav", torch.stack([speech(), speech(start=30_000)], 1), 24_000)
    turns = "call.wav,0,0,0.5,caller,hello\ncall.wav,1,0.5,1,agent,good morning"
    Path("dialogue/metadata.csv").write_text(f"file_name,channel,start,end,speaker_id,text\n{turns}")
    Path("chapter.md").write_text("# One\n\nIt began.\n")
    Path("sentences.txt").write_text("\n".join(f"We saw {number} of them." for number in range(6)))


def _run(words):
    program, *arguments = ["cpu" if word == "cuda" else word for word in words]
    if program == "lace":
        if arguments[:2] == ["listen", "score"]:
            _rate(Path(arguments[2]), Key.load(Path(arguments[4])))
        with fresh_accelerator():
            run(arguments + (_shrinking(arguments[1]) if arguments[0] == "train" and arguments[1:] else []))
    elif program in ("python", "accelerate"):
        _run_script(*without_launcher([program, *arguments]))
    elif program == "sbatch":
        first, last = map(int, arguments[0].removeprefix("--array=").split("-"))
        for task in range(first, last + 1):
            _run(arguments[-1].replace("$SLURM_ARRAY_TASK_ID", str(task)).split())
    elif program in ("arecord", "ffmpeg"):
        sys.stdout.buffer.write(Path("speech.wav").read_bytes())
    elif program == "aplay":
        assert soundfile.read(io.BytesIO(sys.stdin.buffer.read()))[0].any()
    else:
        assert program in ("pip", "pytest", "hf")  # The tests' environment has the package and a token.


def _run_script(name, arguments):
    if name == "lace_hf":
        _run(["lace", *arguments])
    elif name == "training.synthesize":
        with (
            patch.object(synthesize, "piper_reader", lambda voice: lambda text: (speech(30_000).numpy(), 24_000)),
            patch("sys.argv", [name, *arguments, "--held-out", "1"]),
        ):
            synthesize.main()
    else:
        with fresh_accelerator():
            run_module(name, arguments)


def _shrinking(recipe):
    """Overrides that make a training run short and small, and leave alone what it reads and writes."""
    own = _SHRUNK.get(recipe, [])
    if kind_of(recipe, []) == "codec":
        return _SHORT_RUN + _SMALL_CODEC_RUN + own
    # A TTS recipe with overrides of its own starts from a saved model, whose size is settled.
    return [*_SHORT_RUN, "data.batch_positions=600", *(own or _SMALL_TTS)]


def _run_pipeline(words):
    """Run the commands one after the other. Each reads a real pipe."""
    passed = b""
    for stage in "\0".join(words).split("\0|\0"):
        command, target = stage.split("\0"), None
        if command[-2:-1] == ["<"]:
            command, passed = command[:-2], Path(command[-1]).read_bytes()
        if command[-2:-1] == [">"]:
            command, target = command[:-2], Path(command[-1])
        with tempfile.NamedTemporaryFile() as source, tempfile.TemporaryFile("w+") as output:
            Path(source.name).write_bytes(passed)
            with (
                subprocess.Popen(["cat", source.name], stdout=subprocess.PIPE, text=True) as pipe,
                patch("sys.stdin", pipe.stdout),
                contextlib.redirect_stdout(output),
            ):
                _run(command)
            output.seek(0)
            passed = output.buffer.read()
        if target:
            target.write_bytes(passed)
            assert soundfile.read(target)[0].any()


def _rate(folder, key):
    """Write what two raters would send back, with made-up scores."""
    folder.mkdir()
    clips = [clip for system in key.clips for clip in system]
    for rater in (1, 2):
        ratings = [["mos", clip, 1 + rater * index % 5] for index, clip in enumerate(clips)]
        saved = {"format": "lace-listen-ratings", "version": 1, "test": key.test, "rater": str(rater), "name": ""}
        saved |= {"revision": len(ratings), "ratings": ratings}
        (folder / f"ratings-{rater}.json").write_text(json.dumps(saved | {"checksum": checksum(saved)}))
