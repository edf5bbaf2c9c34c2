"""A run goes on only with the data and the codec that it began with, wherever they now lie."""

import json
import shutil
from collections import Counter
from pathlib import Path

import datasets
import pytest
import soundfile

from lace_hf import load_tts
from lace_hf.data.speech import load_speech
from lace_hf.data.token_sets import tokenize_corpus
from lace_hf.training.checksums import speech_checksums
from tests.helpers.corpora import parquet_bytes, tar_bytes, write_files
from tests.helpers.launching import from_scratch, small_codec_run, train_here
from tests.helpers.tiny_models import SMALL_MODEL, tiny_codec, tiny_tts

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
RUNS = {
    "codec": ["lace-mini.yaml", *small_codec_run("audio", "run"), *from_scratch()],
    "voice": ["finetune-tts.yaml", "model=base", "data.source=audio", "data.speeds=[]", "decoder.crops=0"],
    "tts": ["tiny-tts.yaml", "codec=codec", "data.tokens=tokens", f"config={json.dumps(SIZES)}"],
}


def train(name, *more):
    train_here(*RUNS[name], "output_dir=run", "steps=1", "log_with=null", "optimizer.name=adam", *more)


@pytest.fixture(autouse=True)
def _in_a_copy(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(corpus, tmp_path / "here"))
    tiny_tts(**SMALL_MODEL | {"track_phonemes": False}).save_pretrained("base")


def assert_refused(name, message, *more):
    """Both when the run is finished and when it has steps left."""
    before = files()
    for steps in (1, 2):
        with pytest.raises(SystemExit, match=message):
            train(name, f"steps={steps}", *more)
    assert files() == before


def files():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def replace_a_clip():
    """With one of the same name and size."""
    samples, rate = soundfile.read("audio/1.wav")
    soundfile.write("audio/1.wav", samples[::-1], rate)


def edit_the_table(old, new):
    table = Path("audio/metadata.csv")
    table.write_text(table.read_text().replace(old, new))


def tokenize_again(**options):
    shutil.rmtree("tokens")
    tokenize_corpus("audio", "tokens", "codec", **options)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("codec", replace_a_clip, "audio"),
        ("codec", lambda: edit_the_table('\n4.wav,2,""', ""), "number of clips, audio"),
        ("voice", replace_a_clip, "audio"),
        ("voice", lambda: edit_the_table("third", "fourth"), "texts"),
        ("voice", lambda: edit_the_table("1.wav,0", "1.wav,1"), "speakers"),
        ("tts", lambda: (replace_a_clip(), tokenize_again()), "tokens"),
        ("tts", lambda: tokenize_again(compression_rate=0.9), "tokens"),
    ],
)
def test_other_data_is_refused_by_name(name, change, named):
    train(name)
    change()
    assert_refused(name, rf"run holds a run with other data \({named}\)")


@pytest.mark.parametrize("name", ["tts", "voice"])
def test_a_retrained_codec_is_refused_also_by_a_run_without_checksums(name):
    train(name)
    tiny_codec(seed=1).save_pretrained("codec")
    tokenize_again()
    (base := load_tts("base")).codec.load_state_dict(tiny_codec(seed=1).state_dict())
    base.save_pretrained("base")
    assert_refused(name, "run holds a run with another codec")
    Path("run/checkpoint-1/data.json").unlink()
    assert_refused(name, "run holds a run with another codec")


@pytest.mark.parametrize(("name", "key"), [("codec", "source"), ("voice", "source"), ("tts", "tokens")])
def test_a_run_and_its_data_may_move(name, key, tmp_path, monkeypatch, capsys):
    edit_the_table("speaker_id", "chapter")  # The folder's name is then the speaker.
    train(name)
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "there", copy_function=shutil.copyfile))
    shutil.rmtree(tmp_path / "here")
    Path("tokens" if key == "tokens" else "audio").rename("moved")
    train(name, "steps=2", f"data.{key}=moved")
    assert "Resuming from run/checkpoint-1" in capsys.readouterr().out


def test_without_its_checksums_a_run_takes_new_clips_but_no_other_folder():
    train("codec")
    assert_refused("codec", r"other settings \(data.source\)", "data.source=owner/corpus")
    Path("run/checkpoint-1/data.json").unlink()
    replace_a_clip()
    assert_refused("codec", r"other settings \(data.source\)", f"data.source={shutil.copytree('audio', 'other')}")
    train("codec", "steps=2")
    assert Path("run/checkpoint-2/data.json").is_file()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("suffix", ["wav", "tar", "parquet"])
def test_checksums_follow_the_audio_of_each_kind_of_corpus(suffix, streaming, tmp_path):
    def checksums(folder, level):
        wav = bytes([level]) * 80
        kinds = {"wav": wav, "tar": tar_bytes({"a.wav": wav}), "parquet": parquet_bytes([{"audio": {"bytes": wav}}])}
        write_files(tmp_path / folder, {f"0.{suffix}": kinds[suffix]})
        return speech_checksums(load_speech(tmp_path / folder, streaming=streaming))

    assert checksums("one", 1) == checksums("copy", 1) != checksums("other", 2)


def test_few_files_of_a_large_corpus_are_touched(monkeypatch):
    speech = datasets.Dataset.from_dict({"audio": [{"bytes": None, "path": "audio/0.wav"}] * 50_000})
    touched = Counter()
    for name in ("stat", "open"):
        monkeypatch.setattr(Path, name, counted(touched, name))
    speech_checksums(speech)
    assert touched == {"stat": 10_100, "open": 100}


def counted(calls, name):
    method = getattr(Path, name)
    return lambda *arguments, **keywords: calls.update([name]) or method(*arguments, **keywords)
