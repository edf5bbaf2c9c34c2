"""The raters' page in Chromium, on a test of two systems, one utterance and both questions."""

import json
import re
import time
from pathlib import Path

import pytest

from lace_hf.evaluation.listening.key import Key
from lace_hf.evaluation.listening.results import score_test
from lace_hf.evaluation.listening.scores import rating_files
from tests.helpers.listening import chromium, listen, write_systems

UNLOCKED = "#scores [aria-disabled=false]:visible"
NO_STORAGE = "Object.defineProperty(window, 'localStorage', {get() { throw new DOMException('', 'SecurityError'); }})"
FULL_STORAGE = "Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError'); }"
# A busy machine must not stretch the gap between two clicks. Their clock moves only with `window.now`.
STOPPED_CLOCK = """() => {
    Object.defineProperty(MouseEvent.prototype, "timeStamp", {get() { return this.time ??= window.now ?? 0; }});
}"""


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(tmp_path_factory, downloads):
    with chromium(tmp_path_factory.mktemp("profile"), downloads) as browser:
        browser.set_default_timeout(15_000)
        yield browser


@pytest.fixture
def key(browser, tmp_path):
    """Of a new test, which has a part of the browser's storage to itself."""
    systems = write_systems(tmp_path, 4800)
    options = ["--reference", systems[0], "--utterances=1", "--key", tmp_path / "key.json"]
    listen("create", tmp_path / "test", *systems, *options)
    (tmp_path / "test").rename(tmp_path / "handed out #1")
    return Key.load(tmp_path / "key.json")


@pytest.fixture
def open_page(browser, key, tmp_path, downloads):
    folder, pages, errors, requests = tmp_path / "handed out #1", [], [], []

    def open_page(script=""):
        pages.append(page := browser.new_page())
        page.set_viewport_size({"width": 360, "height": 640})
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.add_init_script(script)
        page.goto((folder / "index.html").as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    for file in downloads.iterdir():
        file.unlink()
    assert (errors, [url for url in requests if not url.startswith(folder.as_uri())]) == ([], [])


def begin(page, name):
    page.fill("#name", name)
    page.keyboard.press("Enter")
    return page


def hear(page, position):
    """Wait for this trial, counted from 0, to be ready for a score."""
    page.wait_for_selector(f"#continue:visible, #count:visible:has-text(' {position + 1} of 4')")
    if page.is_visible("#continue"):
        page.press("#continue", "Enter")
    elif page.evaluate("audio.paused") and not page.is_visible(UNLOCKED):
        page.keyboard.press("r" if position > 1 else "p")
    page.wait_for_selector(UNLOCKED)


def rate(page, scores, start=0):
    for position, score in enumerate(scores, start):
        hear(page, position)
        page.keyboard.press(str(score))
        page.wait_for_function(f"session.position > {position}")


def scores_of(page):
    return page.evaluate("session.trials.map((trial) => trial.score)")


def saved_file(page, downloads):
    """The file that the page says it has saved, once it is there."""
    return wait_for(page, downloads / re.search(r"ratings-\S+", page.inner_text("#saved"))[0])


def wait_for(page, path):
    deadline = time.monotonic() + 15
    while not (path.exists() and path.stat().st_size):
        assert time.monotonic() < deadline, f"{path.name} was not saved"
        page.wait_for_timeout(20)
    return path


def click_twice(page, selector):
    box = page.locator(selector).bounding_box()
    for _ in range(2):
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        page.wait_for_timeout(300)


def test_each_score_reaches_its_system_and_scale(open_page, key, downloads):
    page = begin(open_page(), "<b>Zoë</b>")
    for position in range(4):
        if position == 1:
            page.wait_for_function("session.position === 1")
            page.reload()
            page.press("text=Continue as <b>Zoë</b>", "Enter")
            page.keyboard.press("1")  # It has not been heard, so this must do nothing.
            assert page.locator("[aria-pressed=true]").count() == 0
        hear(page, position)
        is_alpha = Path(page.evaluate("audio.src")).stem in key.clips[0]
        page.keyboard.press(str(1 + 3 * is_alpha + position // 2))
    page.press("#save:visible", "Enter")

    assert page.inner_text("#rater") == json.loads(saved_file(page, downloads).read_bytes())["name"] == "<b>Zoë</b>"
    results = score_test(key, rating_files([downloads]))
    assert [[row["mean"] for row in each["means"]] for each in results["scales"].values()] == [[4, 1], [5, 2]]
    orders = page.evaluate("Array.from({length: 99}, () => newSession('').trials.map((each) => each.clip).join())")
    assert len(set(orders)) == 4


def test_the_page_names_the_file_that_holds_the_latest_scores(open_page, key, downloads):
    page = begin(open_page(), "Ann")
    rate(page, [2])
    page.press("#save-early", "Enter")
    assert "Saved 1 of 4 scores" in page.inner_text("#saved")
    files = [saved_file(page, downloads)]
    rate(page, [2, 2, 2], start=1)
    assert page.inner_text("#saved") == "Your last file lacks your latest scores. Save again."
    assert page.is_disabled("#restart")
    page.press("#save", "Enter")
    files.append(saved_file(page, downloads))
    for name in ("ArrowLeft", "4", "ArrowRight", "Enter"):
        page.keyboard.press(name)
    files.append(saved_file(page, downloads))

    assert files == sorted(downloads.iterdir())
    assert [file.stem.split("-", 2)[2] for file in files] == ["1-partial", "2-complete", "3-complete"]
    for given in (files, files[-1:]):
        scales = score_test(key, given)["scales"].values()
        assert [sorted(row["mean"] for row in each["means"]) for each in scales] == [[2, 2], [2, 4]]

    page.on("dialog", lambda dialog: dialog.accept() if files[-1].name in dialog.message else dialog.dismiss())
    page.press("#restart", "Enter")
    page.reload()
    assert "Ann" not in page.inner_text("main")


def test_raters_who_share_a_browser_keep_their_own_scores(open_page):
    first = begin(open_page(), "Ann")
    rate(first, [5])
    second = open_page()
    assert second.is_visible("#begin")
    assert "1 of 4 scores" in second.inner_text("text=Continue as Ann")
    rate(begin(second, "Bob"), [1, 1])
    assert (first.inner_text("#rater"), scores_of(first)) == ("Ann", [5, None, None, None])

    second.press("#leave", "Enter")
    second.press("text=Continue as Ann", "Enter")
    rate(second, [4], start=1)
    rate(first, [3], start=2)
    second.wait_for_function("session.position === 3")
    assert scores_of(first) == scores_of(second) == [5, 4, 3, None]
    first.reload()
    first.press("text=Continue as Bob", "Enter")
    assert scores_of(first) == [1, 1, None, None]


def test_the_browser_renames_a_download_whose_name_is_taken(open_page, downloads):
    """If it overwrote the file instead, no test here could see a clash."""
    page = begin(open_page(), "Ann")
    page.evaluate("save()")
    first = saved_file(page, downloads)
    page.evaluate("session.saves = []; save()")
    wait_for(page, first.with_stem(f"{first.stem} (1)"))
    assert len(list(downloads.iterdir())) == 2


@pytest.mark.parametrize("script", [NO_STORAGE, FULL_STORAGE], ids=["forbidden", "full"])
def test_without_storage_the_page_warns_and_keeps_every_rater(open_page, downloads, script):
    page = begin(open_page(script), "Ann")
    dialogs = []
    assert page.is_visible("#unstored")
    rate(page, [5])
    page.press("#leave", "Enter")
    begin(page, "Bob")
    page.on("dialog", lambda dialog: dialogs.append(dialog.type) or dialog.dismiss())
    with page.expect_event("dialog"):
        page.evaluate("setTimeout(() => location.reload())")
    assert dialogs == ["beforeunload"]
    page.press("#leave", "Enter")
    page.press("text=Continue as Ann", "Enter")
    page.press("#save-early", "Enter")
    assert [score for *_, score in json.loads(saved_file(page, downloads).read_bytes())["ratings"]] == [5]


def test_a_double_click_or_a_held_key_acts_once(open_page, downloads):
    page = begin(open_page(), "Ann")
    page.evaluate(STOPPED_CLOCK)
    rate(page, [3, 3, 3])
    hear(page, 3)
    page.focus("#scores [value='2']")
    for _ in range(8):
        page.keyboard.down("Enter")
        page.wait_for_timeout(80)
    page.keyboard.up("Enter")
    page.wait_for_selector("#save:visible")
    assert page.evaluate("session.saves") == []

    click_twice(page, "#save")
    assert [saved_file(page, downloads)] == list(downloads.iterdir())
    click_twice(page, "#review")
    assert (page.evaluate("session.position"), scores_of(page)) == (3, [3, 3, 3, 2])
    click_twice(page, "#back")
    click_twice(page, "#scores [value='5']")
    assert scores_of(page) == [3, 5, 3, 2]
    for _ in range(2):
        page.keyboard.press("1")
        page.wait_for_timeout(300)
    assert scores_of(page) == [3, 1, 3, 2]
    page.evaluate("window.now = 600")
    page.click("#scores [value='5']")
    assert scores_of(page) == [3, 5, 3, 2]


def test_a_slow_second_click_changes_no_score(open_page):
    page = begin(open_page(), "Ann")
    rate(page, [5, 5, 5, 5])
    for width, height in [(360, 640), (640, 320), (1280, 800)]:
        page.set_viewport_size({"width": width, "height": height})
        back = page.locator("#review").bounding_box()
        page.press("#review", "Enter")
        assert back["y"] + back["height"] <= page.locator("#scores").bounding_box()["y"]
        page.press("#next", "Enter")
    # Back scrolls a short window to its top, which brings a score under the pointer.
    page.press("#review", "Enter")
    page.set_viewport_size({"width": 360, "height": 400})
    page.evaluate("scrollTo(0, 1000)")
    back = page.locator("#back").bounding_box()
    spot = [back["x"] + 20, back["y"] + 20]
    page.mouse.click(*spot)
    assert page.evaluate("(spot) => document.elementFromPoint(...spot).closest('#scores button').value", spot) != "5"
    page.wait_for_timeout(600)
    page.mouse.click(*spot)
    assert scores_of(page) == [5, 5, 5, 5]
    # The list of raters lies where the scores do, so it must not lead to a clip that has one.
    page.press("#leave", "Enter")
    page.press("text=Continue as Ann", "Enter")
    assert page.is_visible("#save")


def test_the_first_screen_shows_who_has_yet_to_save_and_keeps_no_typed_name(open_page):
    page = begin(open_page(), "Ann")
    rate(page, [3, 3, 3, 3])
    page.press("#leave", "Enter")
    assert "Finished, but not saved" in page.inner_text("#sessions")
    page.fill("#name", "Ann")
    page.press("text=Continue as Ann", "Enter")
    page.press("#save", "Enter")
    assert "If it is not there" in page.inner_text("#saved")
    page.press("#leave", "Enter")
    assert "not saved" not in page.inner_text("#sessions")
    assert page.input_value("#name") == ""


def test_the_keys_work_on_other_keyboards(open_page):
    page = begin(open_page(), "Ann")
    rate(page, [3, 3, 3])
    page.keyboard.press("ArrowLeft")
    press = "([key, code]) => (document.dispatchEvent(new KeyboardEvent('keydown', {key, code})), player?.id)"
    # Russian, Greek, Dvorak, and a Chinese input method.
    for key, code, player in [
        ("\N{CYRILLIC SMALL LETTER ZE}", "KeyP", "play-clip"),
        ("\N{GREEK SMALL LETTER RHO}", "KeyR", "play-reference"),
        ("p", "KeyR", "play-clip"),
        ("Process", "KeyR", "play-reference"),
    ]:
        page.evaluate("stop()")
        assert page.evaluate(press, [key, code]) == player
    page.evaluate(press, ["é", "Digit2"])  # French.
    assert scores_of(page) == [3, 3, 2, None]


def test_the_question_and_its_scores_fit_a_phone(open_page):
    page = open_page()
    page.press("#play-example", "Enter")
    page.wait_for_function("audio.src.endsWith('/volume.wav') && audio.currentTime > 0")
    page.set_viewport_size({"width": 640, "height": 200})
    begin(page, "W" * 100)
    rate(page, [3, 3])
    hear(page, 2)
    page.evaluate("scrollTo(0, 1000)")
    assert page.evaluate("scrollY") > 0
    rate(page, [3], start=2)
    assert page.evaluate("scrollY") == 0
    for width, height in [(360, 640), (640, 320)]:
        page.set_viewport_size({"width": width, "height": height})
        size = page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]")
        assert size == [width, height]
