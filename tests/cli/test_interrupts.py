"""A recording from a pipe is stored, however the command ends."""

import io
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile

from lace_hf import decode_file, describe_file, encode_file
from lace_hf.byte_io import Input
from lace_hf.cli.main import run
from lace_hf.interrupts import interrupts_held
from tests.helpers import ROOT
from tests.helpers.recordings import Pipe, recording, voice

RECORDED = recording(voice(2), 24_000, "wav", "pcm_s16le", piped=True)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell ignores it in what it runs in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Microphone(Pipe):
    """Calls `stop` once it has given `count` bytes."""

    def __init__(self, data, count, stop=lambda: signal.raise_signal(signal.SIGINT)):
        super().__init__(data)
        self.count, self.stop = count, stop

    def read(self, size):
        if self.position == self.count:
            self.stop()
        return super().read(min(size, self.count - self.position))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("moment", ["start", "recording"])
def test_the_command_stores_a_recording_and_says_so(tmp_path, moment):
    target, number = tmp_path / "talk.lace", signal.SIGINT if moment == "start" else signal.SIGTERM
    command = [sys.executable, "-c", "from lace_hf.__main__ import main; print(flush=True); main()"]
    command += ["encode", "-", str(target), "--chunk-seconds", "0.32"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        process.stdin.write(RECORDED)  # It is more than an ordinary pipe holds.
        process.stdin.flush()
        wait_until(lambda: moment == "start" or target.exists())
        process.send_signal(number)
        assert process.wait(120) == 128 + number
        said = process.stderr.read().decode().rpartition("\r")[2]
    assert said == f"lace: interrupted. The 2.00 s up to then are kept in {target}.\n"
    assert describe_file(target)["num_samples"] == 48_000
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("chunk_seconds", [None, 0.32])
@pytest.mark.parametrize(("muxer", "encoder"), [("wav", "pcm_s16le"), ("flac", "flac"), ("adts", "aac")])
def test_ctrl_c_ends_a_pipe_with_a_whole_file(tiny, tmp_path, muxer, encoder, chunk_seconds):
    data = recording(voice(6), 24_000, muxer, encoder, piped=True)
    with pytest.raises(KeyboardInterrupt, match="up to then are kept"):
        encode_file(Microphone(data, len(data) // 2 + 1), tmp_path / "a.lace", tiny, chunk_seconds=chunk_seconds)
    assert describe_file(tmp_path / "a.lace")["seconds"] == pytest.approx(3, abs=0.5)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_in_the_model_costs_nothing_that_had_reached_the_pipe(tiny, tmp_path):
    out, into = os.pipe()
    (recorder := threading.Thread(target=os.write, args=(into, RECORDED))).start()

    def press(*_):
        hook.remove()
        recorder.join()
        signal.raise_signal(signal.SIGINT)

    hook = tiny.backbone.encoder.register_forward_hook(press)
    with os.fdopen(out, "rb") as pipe, os.fdopen(into, "wb"), pytest.raises(KeyboardInterrupt):
        encode_file(pipe, tmp_path / "a.lace", tiny, chunk_seconds=0.08)
    encode_file(io.BytesIO(RECORDED), whole := io.BytesIO(), tiny, chunk_seconds=0.08)
    assert (tmp_path / "a.lace").read_bytes() == whole.getvalue()


def test_what_a_kill_would_leave_is_salvaged(tiny, tmp_path):
    live, left = tmp_path / "a.lace", tmp_path / "left.lace"
    encode_file(Microphone(RECORDED, len(RECORDED), lambda: shutil.copy(live, left)), live, tiny, chunk_seconds=0.08)
    (gap,) = decode_file(left, tmp_path / "a.wav", tiny, salvage=True)
    assert gap.end is None
    assert soundfile.info(tmp_path / "a.wav").duration >= 1.4


def test_a_fault_in_a_streamed_recording_leaves_what_came_before(tiny, tmp_path):
    data = recording(np.append(voice(2), np.nan), 24_000, "wav", "pcm_f32le", piped=True)
    with pytest.raises(ValueError, match=r"NaN.*\n.*--salvage"):
        encode_file(Pipe(data), tmp_path / "a.lace", tiny, chunk_seconds=0.08)
    assert decode_file(tmp_path / "a.lace", tmp_path / "a.wav", tiny, salvage=True)[0].start > 1.4


def on_a_small_disk(room, command, data):
    """Run a command that reads `data` from a pipe, and whose files can hold `room` bytes. Return its error."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch("sys.stdin", mock.Mock(buffer=Pipe(data), isatty=bool)), redirect_stderr(io.StringIO()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            with pytest.raises(SystemExit, match="File too large") as caught:
                run(command.split())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    return str(caught.value)


@pytest.mark.parametrize("flags", ["", "--chunk-seconds 2"])
def test_a_full_disk_leaves_the_blocks_that_were_written(tiny, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    tiny.save_pretrained("tiny")
    Path("in.wav").write_bytes(data := recording(voice(24), 24_000, "wav", "pcm_s16le", piped=True))
    run(f"encode in.wav whole.lace --model tiny {flags}".split())
    room = Path("whole.lace").stat().st_size * 3 // 4
    said = on_a_small_disk(room, f"encode - cut.lace --model tiny {flags}", data)
    assert said.endswith("too large. What came before is in cut.lace, which `lace decode --salvage` reads.")
    assert Path("cut.lace").read_bytes() == Path("whole.lace").read_bytes()[:room]
    run(["decode", "cut.lace", "cut.wav", "--model", "tiny", "--salvage"])
    assert soundfile.info("cut.wav").duration > 6
    on_a_small_disk(room, f"encode in.wav again.lace --model tiny {flags}", b"")
    assert not Path("again.lace").exists(), "a file can be read again"


def test_a_full_disk_at_the_far_end_leaves_the_audio_that_was_written(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_pretrained("tiny")
    encode_file(io.BytesIO(RECORDED), "a.lace", tiny)
    decode_file("a.lace", "whole.wav", tiny)
    said = on_a_small_disk(50_000, "decode - cut.wav --model tiny", Path("a.lace").read_bytes())
    assert "What came before is in cut.wav" in said
    assert np.array_equal(soundfile.read("cut.wav")[0][:24_000], soundfile.read("whole.wav")[0][:24_000])
    on_a_small_disk(50_000, "decode a.lace again.wav --model tiny", b"")
    assert not Path("again.wav").exists(), "a file can be read again"


def test_a_pipe_without_audio_replaces_nothing(tiny, tmp_path):
    (tmp_path / "a.lace").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        encode_file(Microphone(RECORDED, 20), tmp_path / "a.lace", tiny, True, chunk_seconds=0.32)
    with pytest.raises(ValueError, match="Cannot read"):
        encode_file(Pipe(b"no audio"), tmp_path / "a.lace", tiny, True, chunk_seconds=0.32)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_the_far_end_of_a_streaming_pipe_keeps_its_audio_too(tiny, tmp_path):
    encode_file(io.BytesIO(RECORDED), packed := io.BytesIO(), tiny, chunk_seconds=0.32)
    data = packed.getvalue()
    with pytest.raises(KeyboardInterrupt, match=r"The 1\.92 s up to then"):
        decode_file(Microphone(data, data.rindex(b"\xac\xe2B") + 5), tmp_path / "a.wav", tiny)
    assert soundfile.info(tmp_path / "a.wav").duration == 1.92


def test_the_far_end_waits_for_the_encoder_to_finish(tiny, tmp_path):
    encode_file(io.BytesIO(RECORDED), packed := io.BytesIO(), tiny)
    out, into = os.pipe()

    def encoder():
        time.sleep(0.3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)
        with os.fdopen(into, "wb") as pipe:
            pipe.write(packed.getvalue())

    threading.Thread(target=encoder).start()
    with os.fdopen(out, "rb") as pipe, pytest.raises(KeyboardInterrupt, match=r"The 2\.00 s"):
        decode_file(pipe, tmp_path / "a.wav", tiny)
    assert soundfile.info(tmp_path / "a.wav").duration == 2


@pytest.mark.parametrize("method", ["read", "seek", "tell"])
def test_ctrl_c_inside_ffmpeg_ends_a_folder_with_one_line(tiny, wav, tmp_path, monkeypatch, capfd, method):
    (tmp_path / "in").mkdir()
    for name in "ab":
        shutil.copy(wav, tmp_path / "in" / f"{name}.wav")
    tiny.save_pretrained(tmp_path / "tiny")
    original, sent = getattr(Input, method), []

    def interrupted(self, *arguments):
        if (tmp_path / "out/a.lace").exists() and self.label.endswith("b.wav") and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
        return original(self, *arguments)

    monkeypatch.setattr(Input, method, interrupted)
    capfd.readouterr()
    with pytest.raises(SystemExit, match="130"):
        run(f"encode {tmp_path}/in {tmp_path}/out --model {tmp_path}/tiny".split())
    said = re.split("[\r\n]", capfd.readouterr().err.strip())
    assert said[-1] == "lace: interrupted. 1 of 2 files are done. The same command does the rest."
    assert "Traceback" not in "".join(said)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.lace"]


def test_a_user_who_insists_is_not_kept_waiting(monkeypatch):
    monkeypatch.setattr("lace_hf.interrupts._INSISTING_SECONDS", 0.2)
    reached = []

    def work():
        for pause in (0, 0, 0.3):
            time.sleep(pause)
            signal.raise_signal(signal.SIGINT)
            reached.append(pause)

    with pytest.raises(KeyboardInterrupt), interrupts_held():
        work()
    assert reached == [0, 0]


def test_another_thread_can_encode_a_pipe(tiny, tmp_path):
    thread = threading.Thread(target=encode_file, args=(Pipe(RECORDED), tmp_path / "a.lace", tiny))
    thread.start()
    thread.join()
    assert describe_file(tmp_path / "a.lace")["seconds"] == 2
