"""The systems of a small listening test, and a real browser."""

import shutil
from contextlib import contextmanager

import pytest
import soundfile
import soxr

from .helpers import speech

UTTERANCES = ["quokka", "numbat/wombat"]
# Keep Chromium from calling home.
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]


def write_systems(folder, samples):
    """Two systems that differ in format, rate, channels, length, level and tags."""
    for index, name in enumerate(UTTERANCES):
        clip = speech(samples + samples // 4 * index, 6000 + 40_000 * index).numpy()
        for system in ("alpha", "omega"):
            (folder / system / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"alpha/{name}.wav", clip, 24_000, "FLOAT")
        with soundfile.SoundFile(folder / f"omega/{name}.flac", "w", 16_000, 2) as file:
            file.title = "made by omega"
            file.write(0.1 * soxr.resample(clip[: -samples // 20], 24_000, 16_000)[:, None].repeat(2, 1))
    return [folder / "alpha", folder / "omega"]


@contextmanager
def chromium():
    if (path := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser
