"""`training/vary_voices.py`."""

import numpy as np
import pytest
import soundfile

import lace_hf
from lace_hf.audio.reader import read_mono
from tests.helpers.signals import speech
from tests.helpers.tones import pitch
from training import vary_voices


@pytest.fixture
def vary(tmp_path, monkeypatch):
    """Runs the script on six clips of Ann and two of Bob, which all sound the same."""
    for speaker, count in {"ann": 6, "bob": 2}.items():
        (tmp_path / "real" / speaker).mkdir(parents=True)
        for number in range(count):
            path = tmp_path / "real" / speaker / f"{number}.wav"
            soundfile.write(path, np.pad(speech(48_000).numpy(), 24_000), 24_000)
            path.with_suffix(".txt").write_text(f"{speaker} {number}")

    def run(*flags):
        monkeypatch.setattr("sys.argv", ["vary_voices", str(tmp_path / "real"), str(tmp_path / "varied"), *flags])
        vary_voices.main()
        return list(lace_hf.load_speech(tmp_path / "varied"))

    return run


def test_each_voice_has_several_clips_of_one_speaker_and_a_sound_of_its_own(vary):
    voices = {}
    for row in vary("--copies", "2", "--without", "bob"):
        assert row["text_normalized"].startswith("ann")
        voices.setdefault(row["speaker_id"], []).append(read_mono(row["audio"], 24_000))
    assert [len(clips) for clips in voices.values()] == [3] * 4
    assert len({clips[0].std() for clips in voices.values()}) == 4
    for name, (first, *others) in voices.items():
        speed = vary_voices.Voice.named(name).speed
        assert all(np.array_equal(first, other) for other in others)
        assert pitch(first, 24_000) == pytest.approx(speed * pitch(speech(48_000).numpy(), 24_000), rel=0.06)
        # Of the second of silence at each end, a margin is left.
        assert len(first) * speed == pytest.approx(48_000 + 7_680, rel=0.03)


def test_an_interrupted_run_goes_on_and_a_finished_one_is_kept(vary, tmp_path):
    vary()
    whole = {path: path.read_bytes() for path in (tmp_path / "varied").iterdir()}
    with pytest.raises(FileExistsError, match="finished"):
        vary()
    for path in [tmp_path / "varied/metadata.csv", min(whole, key=lambda path: path.suffix != ".flac")]:
        path.unlink()
    vary()
    assert {path: path.read_bytes() for path in (tmp_path / "varied").iterdir()} == whole
