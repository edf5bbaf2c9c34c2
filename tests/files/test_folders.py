"""`lace encode` and `decode` over a folder."""

import copy
import os
import re
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile

from lace_hf import describe_file
from lace_hf.audio.writer import AudioWriter
from lace_hf.cli.main import run
from lace_hf.files.folders import output_paths
from tests.helpers import ROOT
from tests.helpers.recordings import read_all, recording, voice, with_tracks
from tests.helpers.signals import speech

CLIPS = {"a.wav": 3000, "Ünï cödé/b c.FLAC": 4000, "deep/er/v1.2.wav": 5000, "twin.wav": 6000, "twin.flac": 7000}

# What each release's own commands made of the folders `recordings` and `phone`, and then of that result.
STORED = ROOT / "tests/fixtures/folders"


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


def lace(line):
    run(line.split())


def times(folder):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def test_every_file_is_coded_or_named(capsys, monkeypatch):
    Path("in/0.wav").write_text("not audio")
    Path("in/film.mp4").write_bytes(recording(voice(0.2), 24_000, "mp4", "aac", video=True))
    shutil.copy("in/a.wav", "in/dictation.001")
    shutil.copy("in/a.wav", "in/.memo.wav")
    with tarfile.open("in/backup.tar", "w") as archive:
        Path("song.mp3").write_bytes(recording(voice(3), 24_000, "mp3", "libmp3lame"))
        archive.add("song.mp3")
    os.mkfifo("in/live.wav")
    Path("in/locked").mkdir()
    scandir = os.scandir

    def guarded(path):
        """Permissions do not stop root."""
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(SystemExit, match="7 of 14 files written, 5 skipped, 2 failed"):
        lace("encode in packed --bitrate 2")
    listed = capsys.readouterr().err
    assert all(f"in/{name} is skipped" in listed for name in (".memo.wav", "._a.wav", "notes.txt", "live.wav"))
    assert "Cannot read in/0.wav as audio" in listed
    assert "in/locked is left out" in listed
    assert {"film.lace", "dictation.lace"} < times("packed").keys()


def test_an_output_is_kept_only_if_it_is_whole_and_of_this_source_and_these_settings(capsys, tiny):
    lace("encode in packed --bitrate 2")
    lace("encode in packed --bitrate 2")
    assert "0 of 7 files written, 5 up to date already, 2 skipped." in capsys.readouterr().out
    soundfile.write("in/a.wav", speech(3000, 9000), 16_000)
    Path("packed/twin.wav.lace").write_bytes(b"")
    lace("encode in/twin.flac packed/twin.flac.lace --bitrate 2.1 --force")
    before = times("packed")
    with pytest.raises(SystemExit, match=r"2 up to date already.* 3 left as they are.*--force"):
        lace("encode in packed --bitrate 2")
    listed = capsys.readouterr().err
    assert "a.lace was made from other audio" in listed
    assert "twin.wav.lace is not a whole .lace file" in listed
    assert "twin.flac.lace was made with other settings" in listed
    assert times("packed") == before
    lace("encode in packed --bitrate 2 --force")
    assert {name for name, _ in times("packed").items() - before.items()} == {
        "a.lace",
        "twin.wav.lace",
        "twin.flac.lace",
    }
    tiny.save_pretrained("tiny")
    with pytest.raises(SystemExit, match="5 left as they are"):
        lace("encode in packed --model tiny")
    assert "was made with another model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("0.2/default", "--no-vbr"),
        ("0.2/capped", "--bitrate 2 --no-vbr"),
        ("0.2/mini", "--compression-rate 0.5"),
        ("0.3/capped", "--bitrate 2 --no-vbr"),
        ("0.3/mini", "--compression-rate 0.5"),
        ("0.3/live", "--chunk-seconds 0.08 --no-vbr"),
    ],
)
def test_the_folders_of_earlier_releases_are_up_to_date(name, flags, capsys):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    lace(f"encode recordings {name} {flags}")
    lace(f"decode {name} {name}-decoded")
    assert capsys.readouterr().out.count("0 of 1 files written, 1 up to date already.") == 2


def test_what_0_3_encoded_under_vbr_is_redone_by_force(capsys):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    lace("decode 0.3/default 0.3/default-decoded")
    assert "1 up to date already" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"1 left as they are.*--force redoes"):
        lace("encode recordings 0.3/default")
    assert "clip.lace may lack quiet sound" in capsys.readouterr().err
    lace("encode recordings 0.3/default --force")
    assert "1 of 1 files written" in capsys.readouterr().out
    lace("encode recordings 0.3/default")
    assert "1 up to date already" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("encode phone 0.3/located --no-vbr", "0.3/located/memo.lace"),
        ("decode 0.3/located 0.3/located-decoded --format flac", "0.3/located-decoded/memo.flac"),
    ],
)
def test_an_output_of_0_3_loses_its_location_by_force(command, output, capsys):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    with pytest.raises(SystemExit, match="1 left as they are"):
        lace(command)
    assert "says where it was recorded" in capsys.readouterr().err
    for flag in ("", "--keep-location", ""):
        lace(f"{command} {flag} --force")
        assert (b"+48.857" in Path(output).read_bytes()) == bool(flag)
        lace(f"{command} {flag}")
        assert "1 up to date already" in capsys.readouterr().out


def test_0_1_recorded_nothing_by_which_its_outputs_are_known(capsys):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    with pytest.raises(SystemExit, match="1 left as they are"):
        lace("encode recordings 0.1/default")
    assert "does not record its source" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="1 failed"):
        lace("decode 0.1/default 0.1/default-decoded --force")
    assert "was not written by this command" in capsys.readouterr().err


def test_the_iterations_of_the_phase_decide_the_audio_and_not_the_tokens(tiny, capsys):
    changed = copy.deepcopy(tiny)
    for iterations in (24, 12):
        changed.config.backbone_config["phase_iterations"] = iterations
        changed.save_pretrained(f"with-{iterations}")
    lace("encode in/deep packed --model with-24")
    lace("decode packed out --model with-24")
    lace("encode in/deep packed --model with-12")
    assert "1 up to date already" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1 left as they are"):
        lace("decode packed out --model with-12")


def test_a_folder_goes_on_with_the_model_that_it_began_with(tiny, monkeypatch):
    monkeypatch.setattr("lace_hf.cli.codec.DEFAULT_CODEC", "no-longer-the-default")
    lace("encode in packed --bitrate 2 --model lace-mini")
    Path("packed/a.lace").unlink()
    lace("encode in packed --bitrate 2")
    assert describe_file("packed/a.lace")["model"] == "lace-mini"
    tiny.save_pretrained("tiny")
    lace("encode in local --model tiny")
    with pytest.raises(SystemExit, match=r"made with a local model.*--model"):
        lace("encode in local")


@pytest.mark.parametrize("kind", ["wav", "flac", "aiff", "caf", "mp3", "ogg", "opus"])
def test_decoding_knows_its_own_outputs(kind, capsys):
    lace("encode in/deep packed --bitrate 2")
    command, output = f"decode packed out --format {kind}", Path(f"out/er/v1.2.{kind}")
    lace(command)
    lace(command)
    assert "1 up to date already" in capsys.readouterr().out
    whole = output.read_bytes()
    # The tags of AIFF come last, so one that is cut counts as a stranger's.
    output.write_bytes(b"" if kind == "aiff" else whole[: len(whole) * 6 // 10])
    with pytest.raises(SystemExit, match="1 left as they are"):
        lace(command)
    lace(f"{command} --force")
    with pytest.raises(SystemExit, match="1 left as they are"):
        lace(f"{command} --end 0.1")
    assert len(output.read_bytes()) == len(whole)

    samples, properties = read_all(output)
    assert len(samples) / properties.sampling_rate == pytest.approx(5000 / 16_000, abs=0.01)
    tags = {"encoded_by": re.search(rb"lace-hf \S{49}", whole)[0].decode()}
    with output.open("wb") as stream:  # As an editor would, which keeps the tags.
        AudioWriter(stream, "", kind, replace(properties, tags=tags)).write([samples / 2, samples])
    edited = output.read_bytes()
    with pytest.raises(SystemExit, match="1 failed"):
        lace(f"{command} --force")
    assert ("has been edited" in capsys.readouterr().err, output.read_bytes()) == (True, edited)


def test_an_output_with_a_hole_is_never_up_to_date_in_silence(capsys):
    lace("encode in packed --bitrate 2")
    Path("packed/a.lace").write_bytes(Path("packed/a.lace").read_bytes()[:-5])
    for _ in range(2):
        lace("decode packed out --salvage")
        assert "a.lace is damaged after" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="4 up to date already, 1 failed"):
        lace("decode packed out")
    assert "a.lace is damaged after" in capsys.readouterr().err


def test_an_output_is_of_one_track(capsys):
    Path("calls").mkdir()
    Path("calls/a.rec").write_bytes(with_tracks("matroska", "flac", {"a": voice(0.2), "b": voice(0.3)}, 24_000))
    with pytest.raises(SystemExit, match="1 failed"):
        lace("encode calls packed")
    assert "2 audio tracks" in capsys.readouterr().err
    for _ in range(2):
        lace("encode calls packed --track 2")
    assert describe_file("packed/a.lace")["seconds"] == 0.3
    with pytest.raises(SystemExit, match="1 left as they are"):
        lace("encode calls packed --track 1")


def test_decoding_never_replaces_a_recording(capsys):
    lace("encode in packed --bitrate 2")
    before = {path: path.read_bytes() for path in Path("in").rglob("*") if path.is_file()}
    with pytest.raises(SystemExit, match="2 failed"):
        lace("decode packed in --force")
    assert "in/a.wav was not written by this command" in capsys.readouterr().err
    assert all(path.read_bytes() == data for path, data in before.items())

    lace("decode packed copies")
    lace("encode copies again --bitrate 2")
    with pytest.raises(SystemExit, match="5 failed"):
        lace("decode again copies --force")
    assert "is the recording that again/a.lace was made from" in capsys.readouterr().err


def test_a_link_from_an_output_to_another_input_is_not_written_through():
    Path("packed").mkdir()
    Path("packed/a.lace").symlink_to("../in/twin.wav")
    with pytest.raises(SystemExit, match="1 failed"):
        lace("encode in packed --bitrate 2 --force")
    assert soundfile.info("in/twin.wav").frames == 6000


def test_a_private_folder_stays_private():
    Path("in/deep").chmod(0o700)
    lace("encode in packed --bitrate 2")
    assert Path("packed/deep").stat().st_mode & 0o077 == 0
    assert Path("packed").stat().st_mode == Path("in").stat().st_mode
    assert Path("packed/a.lace").stat().st_mode == Path("in/a.wav").stat().st_mode
    lace("encode in/deep/er packed --bitrate 2")
    assert Path("packed/v1.2.lace").stat().st_mode & 0o077 == 0, "a folder above its source is closed"


def test_no_two_files_share_an_output():
    names = [Path(name) for name in ("a.wav", "a.mp3", "a.wav.flac", "B.wav", "b.ogg")]
    assert len({str(path).lower() for path in output_paths(names, Path(), Path("out"), ".lace").values()}) == 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("encode in in/a.wav", "output must be one"),
        ("encode in new --num-quantizers 99", "num_quantizers"),
        ("decode in new", "holds nothing to convert"),
    ],
)
def test_bad_input_is_refused_before_any_work(line, message):
    with pytest.raises(SystemExit, match=message):
        run(line.split())
    assert not Path("new").exists()
