import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy import stats

from lace_hf.audio import AudioWriter
from lace_hf.cli.main import run
from lace_hf.listening.key import Key
from lace_hf.listening.ratings import checksum
from lace_hf.listening.scores import holm, score_test, summarise

from .listening import chromium, write_systems


def listen(*arguments):
    run(["listen", *map(str, arguments)])


@pytest.fixture
def systems(tmp_path):
    return write_systems(tmp_path, 24_000)


@pytest.fixture
def create(tmp_path):
    def create(*arguments, name="test"):
        listen("create", tmp_path / name, *arguments, "--key", tmp_path / f"{name}.json")
        return Key.load(tmp_path / f"{name}.json")

    return create


class TestCreate:
    def test_nothing_that_raters_get_tells_the_systems_apart(self, create, systems, tmp_path):
        (systems[1] / "quokka.flac").chmod(0o600)
        key, folder = create(*systems, "--reference", systems[0]), tmp_path / "test"
        files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        everything = b"".join(files.values()) + str([path.relative_to(folder) for path in files]).encode()
        assert [
            word for word in ("alpha", "omega", "quokka", "wombat", tmp_path.name) if word.encode() in everything
        ] == []
        assert len(set(files.values())) == len(files) == 4 + 6
        assert len({(path.stat().st_mtime_ns, path.stat().st_mode) for path in files}) == 1

        listed = json.loads((folder / "test.js").read_text().removeprefix("const TEST =").rstrip(";\n"))["clips"]
        assert list(listed) == sorted(listed)
        for one, other in zip(*key.clips, strict=True):
            assert listed[one] == listed[other]
            paths = [folder / f"audio/{name}.wav" for name in (one, other)]
            assert files[paths[0]][:44] == files[paths[1]][:44]
            clips = [soundfile.read(path)[0] for path in paths]
            assert [len(files[path]) for path in paths] == [44 + 2 * len(clips[0])] * 2
            assert np.std(clips[0]) == pytest.approx(np.std(clips[1]), rel=0.1)
            assert np.corrcoef(clips)[0, 1] > 0.7  # The same utterance, though one has lost all above 8 kHz.
            assert clips[1][-1000:].any()
        assert os.name != "posix" or not any(path.stat().st_mode & 0o077 for path in (folder, tmp_path / "test.json"))

    def test_files_are_made_in_the_order_of_their_random_names(self, create, systems, monkeypatch):
        made, write = [], AudioWriter.write
        monkeypatch.setattr(AudioWriter, "write", lambda self, chunks: made.append(self.name) or write(self, chunks))
        create(*systems, "--reference", systems[0])
        assert made == sorted(made)
        assert len(made) == 6

    def test_the_seed_draws_the_utterances_but_not_the_names(self, create, systems):
        one, other = (create(*systems, "--utterances=1", name=name) for name in "ab")
        assert one.utterances == other.utterances
        assert len(one.utterances) == 1
        assert len({one.test, other.test, *np.ravel([one.clips, other.clips])}) == 6

    def test_the_key_says_what_each_clip_is_and_nothing_clips(self, create, systems, tmp_path):
        soundfile.write(systems[0] / "quokka.wav", np.eye(1, 9000, 4000)[0], 24_000)
        soundfile.write(systems[1] / "quokka.flac", np.zeros(100), 16_000)
        key = create(f"a click={systems[0]}", systems[1].rename(tmp_path / "rate=0.5"))
        assert (key.systems, key.utterances) == (["a click", "rate=0.5"], ["numbat/wombat", "quokka"])
        peaks = [np.abs(soundfile.read(tmp_path / f"test/audio/{row[1]}.wav")[0]).max() for row in key.clips]
        assert peaks == pytest.approx([0.99, 0], abs=1e-3)

    @pytest.mark.parametrize(
        ("change", "line", "message"),
        [
            (None, "test alpha omega --key test/../test/key.json", "must lie outside"),
            (None, "test alpha omega --key alpha/quokka.wav", "never replaced"),
            (None, "alpha omega --key key.json", "not an empty folder"),
            (None, "test alpha alpha --key key.json", "Two systems are called alpha"),
            (None, "test alpha --only smos --key key.json", "needs --reference"),
            ("alpha/more.wav", "test alpha omega --key key.json", "omega lacks 1 of the 3 utterances, such as more"),
            ("alpha/quokka.flac", "test alpha omega --key key.json", "the same utterance"),
            ("alpha/quokka.wav", "test alpha omega --key key.json", "quokka.wav"),
        ],
    )
    def test_a_refusal_leaves_nothing(self, systems, tmp_path, monkeypatch, change, line, message):
        monkeypatch.chdir(tmp_path)
        if change:
            Path(change).write_text("not audio")
        before = set(tmp_path.rglob("*"))
        with pytest.raises(SystemExit, match=message):
            listen("create", *line.split())
        assert set(tmp_path.rglob("*")) == before


KEY = Key("t", ["mos", "smos"], ["<b>one</b>", "two | 2"], ["u", "v"], [["a", "b"], ["c", "d"]])


def saved(rater, mos, smos=(3, 3, 3, 3), **fields):
    """What the page saves, with made-up scores for the clips of `KEY`."""
    scales = {"mos": mos, "smos": smos}
    ratings = [[scale, clip, score] for scale in scales for clip, score in zip("abcd", scales[scale], strict=False)]
    file = {"format": "lace-listen-ratings", "version": 1, "test": "t", "rater": rater, "revision": len(ratings)}
    file |= {"name": "", "ratings": ratings} | fields
    return file | {"checksum": checksum(file)}


class TestScore:
    @pytest.fixture
    def folder(self, tmp_path):
        KEY.save(tmp_path / "key.json")
        (folder := tmp_path / "ratings").mkdir()
        (folder / "1.json").write_text(json.dumps(saved("1", [5, 4, 2, 2], name="Ann")))
        # As an editor on Windows saves it again.
        (folder / "2.json").write_text(json.dumps(saved("2", [4, 3, 3, 1]), indent=4), "utf-8-sig", newline="\r\n")
        return folder

    def test_figures_are_those_of_the_raters_means(self):
        scores = np.random.default_rng(0).integers(1, 6, (9, 3, 7))
        summary, means = summarise(scores, "xyz"), scores.mean(2).T
        low, high = stats.ttest_1samp(means[1], 0).confidence_interval()
        assert summary["means"][1] == pytest.approx(
            {"system": "y", "mean": (low + high) / 2, "margin": (high - low) / 2}
        )
        pair, expected = summary["pairs"][1], stats.ttest_rel(means[0], means[2])
        assert (pair["systems"], pair["t"], pair["p"]) == (["x", "z"], *map(pytest.approx, expected))
        assert pair["p_by_utterance"] == pytest.approx(stats.ttest_rel(*scores.mean(0)[[0, 2]]).pvalue)
        assert holm([0.04, 0.01, None, 0.03, 0.6]) == pytest.approx([0.12, 0.05, None, 0.12, 1])

    @pytest.mark.parametrize("raters", [1, 3])
    def test_no_spread_gives_no_interval_and_no_p(self, raters):
        (pair,) = summarise(np.array([[[5, 4, 4], [1, 1, 1]]] * raters), "xy")["pairs"]
        assert (pair["margin"], pair["p"], pair["p_holm"]) == (None, None, None)

    @pytest.mark.parametrize(
        ("content", "reason"),
        [
            (saved("1", [5, 4, 2, 2]), "same rater as 1.json"),
            (saved("1", [1, 1, 1, 1], smos=[]), "same rater as 1.json"),
            (saved("3", [1, 1, 1], smos=[]), "it has 3 of the 4 scores"),
            (saved("3", [1] * 4, test="other"), "another test"),
            (saved("3", [1] * 4, version=2), "another version"),
            (saved("3", [1] * 4) | {"ratings": saved("3", [2] * 4)["ratings"]}, "was changed"),
            (saved("1", [5, 4, 2, 2]) | {"rater": "3"}, "was changed"),
            *((saved("3", [1, 1, 1, score]), "was changed") for score in (0, 6, 2.5, True, "3", None)),
            *((saved("3", [], ratings=each), "was changed") for each in ([["mos", "z", 1]], [["mos", "a", 1]] * 2, 7)),
            *((text, "not a whole file") for text in ("", "[]", json.dumps(saved("3", [1] * 4))[:-9])),
            pytest.param("[" * 100_000, "not a whole file", id="deep"),
        ],
    )
    def test_a_file_that_cannot_count_is_named_and_changes_nothing(self, folder, content, reason):
        expected = score_test(KEY, sorted(folder.iterdir()))
        (folder / "3.json").write_text(content if isinstance(content, str) else json.dumps(content))
        results = score_test(KEY, sorted(folder.iterdir()))
        assert (results["scales"], expected["notes"]) == (expected["scales"], [])
        assert results["notes"][0].startswith("3.json is left out")
        assert reason in results["notes"][0]

    def test_a_finished_part_counts_and_a_repeated_name_is_noted(self, folder):
        (folder / "3.json").write_text(json.dumps(saved("3", [3, 3, 2, 2], smos=[1], name="ann ")))
        results = score_test(KEY, sorted(folder.iterdir()))
        assert [each["raters"] for each in results["scales"].values()] == [3, 2]
        assert "1.json, 3.json give the same name" in results["notes"][-1]

    def test_names_stay_text_and_no_input_is_replaced(self, folder, tmp_path, capsys):
        (folder / "<img src=x>\x1b[2J.json").write_text("")
        command = ["score", folder, folder / "1.json", "--key", tmp_path / "key.json", "--force", "--json"]
        listen(*command, tmp_path / "out.json")
        printed, written = capsys.readouterr().out, (tmp_path / "out.json").read_text()
        assert r"| \<b\>one\</b\> | two \| 2 | +2.00 ± 6.35 | 4.00 | 0.16 |" in printed
        assert r"\<img src=x\> \[2J.json is left out" in printed
        assert json.loads(written)["scales"]["mos"]["scores"]["2"] == [[4, 3], [3, 1]]
        assert [word for word in (str(tmp_path), "Ann", "same rater") if word in printed + written] == []
        for path in (tmp_path / "key.json", folder / "2.json"):
            with pytest.raises(SystemExit, match="is an input too"):
                listen(*command, path)

    def test_errors(self, folder, tmp_path):
        with pytest.raises(SystemExit, match="is not a key"):
            listen("score", folder, "--key", folder / "1.json")
        with pytest.raises(SystemExit, match=r"nothing to score\. key\.json is left out"):
            listen("score", tmp_path / "key.json", "--key", tmp_path / "key.json")


def test_a_rater_takes_the_test_in_a_browser(create, tmp_path):
    with chromium() as browser:
        systems = write_systems(tmp_path, 7200)
        key = create(*systems, "--reference", systems[0])
        shutil.move(tmp_path / "test", folder := tmp_path / "handed out #1")
        page, errors, requests = browser.new_page(viewport={"width": 360, "height": 640}), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "index.html").as_uri())
        page.fill("#name", "<b>Zoë</b>")
        page.keyboard.press("Enter")

        for position in range(8):
            if position % 4 == 0:
                page.press("#continue:visible", "Enter")
            page.wait_for_selector(f"#count:has-text(' {position + 1} of 8')")
            if position == 2:
                page.reload()
                page.keyboard.press("1")  # It has not been heard, so this must do nothing.
                assert page.locator("[aria-pressed=true]").count() == 0
                page.keyboard.press("p")
            page.wait_for_selector("#scores [aria-disabled=false]")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert page.evaluate("document.documentElement.scrollHeight <= innerHeight")
            # Score what was played, to show that a score reaches the right system and scale.
            is_alpha = Path(page.evaluate("audio.src")).stem in key.clips[0]
            page.keyboard.press(str(1 + 3 * is_alpha + position // 4))
        with page.expect_download() as download:
            page.press("#save:visible", "Enter")
        download.value.save_as(tmp_path / "ratings.json")
        orders = page.evaluate("Array.from({length: 20}, () => newSession('').trials.map((each) => each.clip).join())")

    results = score_test(key, [tmp_path / "ratings.json"])
    assert [[row["mean"] for row in each["means"]] for each in results["scales"].values()] == [[4, 1], [5, 2]]
    assert json.loads((tmp_path / "ratings.json").read_bytes())["name"] == "<b>Zoë</b>"
    assert len(set(orders)) > 10
    assert (errors, [url for url in requests if not url.startswith(folder.as_uri())]) == ([], [])
