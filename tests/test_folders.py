"""`lace encode` and `decode` over a folder."""

from pathlib import Path

import pytest
import soundfile

from lace_hf.cli.folders import output_paths
from lace_hf.cli.main import run

from .helpers import speech

CLIPS = {"a.wav": 3000, "Ünï cödé/b c.FLAC": 4000, "deep/er/v1.2.wav": 5000, "twin.wav": 6000, "twin.flac": 7000}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, samples in CLIPS.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(Path("in", name), speech(samples), 16_000)
    for name in ("notes.txt", "._a.wav"):
        Path("in", name).write_text("not audio")


def lengths(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): soundfile.info(path).frames for path in files}


def test_a_tree_comes_back_with_every_file():
    run(["encode", "in", "packed", "--bitrate", "2"])
    run(["decode", "packed", "out", "--format", "flac"])
    assert lengths("out") == {
        "a.flac": 3000,
        "Ünï cödé/b c.flac": 4000,
        "deep/er/v1.2.flac": 5000,
        "twin.wav.flac": 6000,
        "twin.flac.flac": 7000,
    }


def test_a_bad_file_is_listed_and_costs_no_other(capsys):
    Path("in/0.wav").write_text("not audio")
    with pytest.raises(SystemExit, match=r"1 could not be converted.*5 of 6 files written"):
        run(["encode", "in", "packed", "--bitrate", "2"])
    assert "Cannot read in/0.wav as audio" in capsys.readouterr().err
    assert len(list(Path("packed").rglob("*.lace"))) == 5


def test_existing_files_are_kept_unless_forced(capsys):
    Path("packed").mkdir()
    Path("packed/a.lace").write_text("mine")
    run(["encode", "in", "packed", "--bitrate", "2"])
    assert "4 of 5 files written. 1 existed" in capsys.readouterr().out
    assert Path("packed/a.lace").read_text() == "mine"
    run(["encode", "in", "packed", "--bitrate", "2", "--force"])
    assert Path("packed/a.lace").read_bytes()[:4] == b"LACE"


def test_no_two_files_share_an_output():
    names = [Path(name) for name in ("a.wav", "a.mp3", "a.wav.flac", "B.wav", "b.ogg")]
    assert len({str(path).lower() for path in output_paths(names, Path(), Path("out"), ".lace").values()}) == 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("encode in in/a.wav", "output must be one"),
        ("encode in new --num-quantizers 99", "num_quantizers"),
        ("decode in new", "no files that end in .lace"),
        ("decode a.lace new --format flac", "for folders"),
    ],
)
def test_bad_input_is_refused_before_any_work(line, message):
    with pytest.raises(SystemExit, match=message):
        run(line.split())
    assert not Path("new").exists()
