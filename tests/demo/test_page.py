"""`lace demo`, and its page in a browser."""

import base64
import io
import json
import re
import stat
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lace_hf.cli.main import run
from lace_hf.codec.defaults import file_options
from lace_hf.demo import versions
from tests.helpers.listening import chromium
from tests.helpers.signals import speech

MARKUP = '</script><img src=x onerror="window.broken=1">$js'


def content_of(folder):
    page = Path(folder, "index.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def samples_of(version):
    return soundfile.read(io.BytesIO(base64.b64decode(version["flac"])), dtype="float32")[0]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A private recording of 6 s with markup in its name and its title, and the folder of its page."""
    folder = tmp_path_factory.mktemp("demo")
    path = folder / "<b>call & co.flac"
    with soundfile.SoundFile(path, "w", 24_000, 1) as file:
        file.title = MARKUP
        file.write(speech(6 * 24_000).numpy())
    path.chmod(0o600)
    run(["demo", str(path), str(folder / "out")])
    return path, folder / "out"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile"), tmp_path_factory.mktemp("downloads")) as browser:
        yield browser


@pytest.fixture
def page(browser, made):
    page = browser.new_page()
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or faults.append(request.url))
    page.goto((made[1] / "index.html").as_uri())
    page.wait_for_function("() => [...document.querySelectorAll('audio')].every((each) => each.readyState === 4)")
    yield page
    page.close()
    assert faults == []


def players(page):
    """Whether each version plays, and where it is."""
    return page.eval_on_selector_all("audio", "all => all.map((each) => [!each.paused, each.currentTime])")


def test_each_version_has_the_sound_and_the_cost_of_its_setting(made, small):
    path, folder = made
    original, plain, lace, half, quarter = content_of(folder)["versions"]
    audio = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
    np.testing.assert_allclose(samples_of(original), audio, atol=1e-4)
    assert {duration for layer in plain["layers"] for duration in layer} == {1}

    tokens = small.encode(audio[None, None], options=file_options(small.config, {}))
    assert lace["layers"] == [row[row > 0].tolist() for row in tokens.durations[0]]
    np.testing.assert_allclose(samples_of(lace), small.decode(**tokens).audio_values[0, 0], atol=2e-3)
    assert lace["bytes"] == pytest.approx(plain["bytes"], rel=0.3)
    assert quarter["bytes"] < 0.65 * half["bytes"] < 0.65**2 * lace["bytes"]


def test_a_recording_gets_one_page_that_is_as_private_as_itself(made):
    (path,) = made[1].iterdir()
    assert path.name == "index.html"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_long_recording_is_cut_and_another_model_may_code_it(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(versions, "LONGEST_SECONDS", 2)
    tiny.save_pretrained("model")
    soundfile.write("long", np.stack([speech(80_000)] * 2, 1), 16_000, format="WAV")
    run(["demo", "long", "--model", "model"])
    content = content_of("lace-demo")
    assert (content["seconds"], content["isCut"], content["model"]) == (2, True, "a local model")


def test_digital_silence_has_no_tokens(small):
    samples = np.concatenate([speech().numpy(), np.zeros(10 * 24_000, np.float32), speech().numpy()])
    excerpt = versions.Excerpt("gap", {}, samples, 24_000, is_cut=False)
    _, *coded = versions.versions_of(excerpt, small, file_options(small.config, {}))
    for version in coded:
        assert version.ends.shape[1] == 12 * 75
        assert len(version.samples) == len(samples)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.MP3", "no recording missing.MP3"),
        ("missing out", "no recording missing"),
        ("notes.txt", "notes.txt"),
        ("speech.wav notes.txt", "notes.txt is a file"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(arguments, message, wav, monkeypatch):
    monkeypatch.chdir(wav.parent)
    Path("notes.txt").write_text("No audio.")
    with pytest.raises(SystemExit, match=message):
        run(["demo", *arguments.split()])
    assert sorted(path.name for path in Path().iterdir()) == ["notes.txt", "speech.wav"]


def test_names_and_tags_are_shown_as_text(page):
    assert page.inner_text("h1") == "<b>call & co.flac"
    assert page.text_content("dd") == MARKUP
    assert page.locator("img").count() == 0
    assert re.fullmatch(r"\d+ tokens a second, [\d,]+ bytes", page.locator(".cost").nth(2).inner_text())


def test_a_click_seeks_and_switching_keeps_the_place_while_it_plays(page):
    for _ in range(3):
        page.click("#zoom-out")
    box = page.locator("#spectrogram").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 3, box["y"] + 10)
    assert players(page)[0] == [False, pytest.approx(2, abs=0.05)]
    assert page.locator(".picture i").first.bounding_box()["x"] == pytest.approx(box["x"] + box["width"] / 3, abs=2)

    page.get_by_role("radio").nth(2).check()
    assert players(page)[2] == [False, pytest.approx(2, abs=0.05)]
    page.click("#play")
    page.wait_for_function("() => parseFloat(document.body.style.getPropertyValue('--playhead')) > 35")
    page.get_by_role("radio").nth(1).check()
    assert [plays for plays, _ in players(page)] == [False, True, False, False, False]
    assert players(page)[1][1] >= players(page)[2][1] - 0.05 > 2


def test_it_works_by_keyboard(page):
    for key in ("ArrowRight", "ArrowRight", "ArrowLeft", "4", "ArrowUp"):
        page.keyboard.press(key)
    assert page.get_by_role("radio").nth(2).is_checked()
    assert players(page)[2] == [False, 2]
    page.keyboard.press("Space")
    assert players(page)[2][0]
    page.keyboard.press("Space")
    assert not players(page)[2][0]


def test_it_fits_a_phone_and_turns_to_the_playhead(page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    first = page.locator("canvas").last.evaluate("canvas => canvas.toDataURL()")
    page.keyboard.press("ArrowRight")
    assert page.locator("canvas").last.evaluate("canvas => canvas.toDataURL()") != first
    assert 0 < page.locator(".picture i").last.bounding_box()["x"] < 320
