import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from scipy import stats
from torchaudio.functional import loudness

from lace_hf.audio.reader import AudioReader
from lace_hf.audio.writer import AudioWriter
from lace_hf.evaluation.listening import stimuli
from lace_hf.evaluation.listening.key import Key
from lace_hf.evaluation.listening.results import holm, score_test, summarise
from lace_hf.evaluation.listening.scores import checksum, rating_files
from tests.helpers.listening import listen, write_systems
from tests.helpers.signals import speech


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
        key = create(*systems, "--reference", systems[0])
        folder = tmp_path / "test"
        files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        everything = b"".join(files.values()) + str([path.relative_to(folder) for path in files]).encode()
        assert [
            word for word in ("alpha", "omega", "quokka", "wombat", tmp_path.name) if word.encode() in everything
        ] == []
        assert len(set(files.values())) == len(files) == 5 + 7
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
        made = []
        write = AudioWriter.write
        monkeypatch.setattr(AudioWriter, "write", lambda self, chunks: made.append(self.name) or write(self, chunks))
        create(*systems, "--reference", systems[0])
        assert made == ["volume.wav", *sorted(made[1:])]
        assert len(made) == 7

    def test_the_seed_samples_the_utterances_but_not_the_names(self, create, systems):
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


def odd_clips():
    voice = speech(72_000).numpy()
    rng = np.random.default_rng(0)
    click = np.eye(1, len(voice), 30_000)[0]
    time = np.arange(len(voice)) / 24_000
    return {
        "silence": 0 * voice,
        "dither": rng.integers(-1, 2, len(voice)) / 32_768,
        "offset": 0 * voice + 0.5,
        "click": 1e-4 * rng.normal(size=len(voice)) + 0.5 * click,
        "rumble": 0.9 * np.sin(2 * np.pi * 3 * time),
        "hiss": 0.1 * rng.normal(size=len(voice)),
        "speech with a click": 0.02 * voice / voice.std() + 2 * click,
        "speech on an offset": 0.02 * voice + 0.9,
    }


class TestLevels:
    @pytest.fixture
    def heard(self, create, tmp_path):
        """What raters get of each odd clip and of plain speech, and the clip that they set the volume by."""
        sources = odd_clips() | {"speech": speech(72_000).numpy()}
        for name, clip in sources.items():
            (tmp_path / name).mkdir()
            soundfile.write(tmp_path / name / "one.wav", clip, 24_000, "FLOAT")
        key = create(*(tmp_path / name for name in sources))
        files = {name: row[0] for name, row in zip(key.systems, key.clips, strict=True)} | {"volume": "volume"}
        return {name: soundfile.read(tmp_path / f"test/audio/{file}.wav")[0] for name, file in files.items()}

    def test_speech_is_at_the_standard_loudness_whatever_else_the_test_holds(self, heard):
        for name in ("speech", "speech on an offset", "volume"):
            assert float(loudness(torch.from_numpy(heard[name])[None], 48_000)) == pytest.approx(-26, abs=0.2)
        assert np.corrcoef(heard["volume"], heard["speech"])[0, 1] > 0.99
        assert np.std(heard["speech with a click"][:55_000]) == pytest.approx(np.std(heard["speech"][:55_000]), rel=0.1)
        assert max(np.abs(clip).max() for clip in heard.values()) == pytest.approx(0.99, abs=1e-3)

    def test_silence_is_not_turned_up_and_odd_clips_are_named(self, capsys, heard):
        assert max(np.abs(heard[name]).max() for name in ("silence", "dither", "offset")) < 1e-4
        warnings = capsys.readouterr().err
        assert f"{Path('dither/one.wav')}: it is below -70 LUFS" in warnings
        assert f"{Path('speech with a click/one.wav')}: its peaks would clip" in warnings
        assert f"{os.sep}speech{os.sep}" not in warnings

    def test_a_test_of_nothing_but_silence_is_refused(self, create, tmp_path):
        (tmp_path / "mute").mkdir()
        soundfile.write(tmp_path / "mute/one.wav", np.zeros(8000), 8000)
        with pytest.raises(SystemExit, match="Every clip of the test is silent"):
            create(tmp_path / "mute")


class TestLimits:
    @pytest.fixture
    def decoded(self, monkeypatch):
        """The seconds of each chunk that is decoded."""
        seconds = []
        chunks = AudioReader.chunks

        def counted(self):
            for chunk in chunks(self):
                seconds.append(len(chunk) / self.properties.sampling_rate)
                yield chunk

        monkeypatch.setattr(AudioReader, "chunks", counted)
        return seconds

    @staticmethod
    def state_length(monkeypatch, seconds):
        monkeypatch.setattr(AudioReader, "seconds", property(lambda _: seconds, lambda *_: None), raising=False)

    @pytest.mark.parametrize("stated", [600, None, 1])
    def test_a_long_clip_is_decoded_only_up_to_the_limit(self, create, systems, decoded, monkeypatch, stated):
        soundfile.write(systems[1] / "quokka.flac", np.zeros(600 * 8000, np.int16), 8000)
        self.state_length(monkeypatch, stated)
        with pytest.raises(SystemExit, match=r"quokka\.flac is longer than the 120 s"):
            create(*systems)
        assert 120 < sum(decoded) < 130

    def test_a_header_that_states_too_much_refuses_nothing(self, create, systems, monkeypatch):
        self.state_length(monkeypatch, 100_000)
        assert len(create(*systems).utterances) == 2

    def test_too_long_a_test_is_refused_by_its_headers(self, create, systems, decoded, monkeypatch):
        monkeypatch.setattr(stimuli, "LONGEST_TEST_HOURS", 4 / 3600)
        with pytest.raises(SystemExit, match="Take fewer --utterances"):
            create(*systems)
        assert decoded == []


KEY = Key("t", ["mos", "smos"], ["<b>one</b>", "two | 2"], ["u", "v"], [["a", "b"], ["c", "d"]])


def saved(rater, mos, smos=(3, 3, 3, 3), **fields):
    """What the page saves, with made-up scores for the clips of `KEY`."""
    scales = {"mos": mos, "smos": smos}
    ratings = [[scale, clip, score] for scale in scales for clip, score in zip("abcd", scales[scale], strict=False)]
    file = {"format": "lace-listen-ratings", "version": 1, "test": "t", "rater": rater, "revision": len(ratings)}
    file |= {"name": "", "ratings": ratings} | fields
    return file | {"checksum": checksum(file)}


# As 0.2 wrote them, and as Chromium named them after "Save so far".
KEY_OF_0_2 = """{"format": "lace-listen-key", "version": 1, "test": "a33254947d213c1e", "scales": ["mos"],
"systems": ["alpha", "omega"], "utterances": ["quokka"], "clips": [["47ba32b125121c33"], ["678dcc279b939a4f"]]}"""
RATINGS_OF_0_2 = {
    "ratings-eb99c80687742bfa.json": """{"format":"lace-listen-ratings","version":1,"test":"a33254947d213c1e",
"rater":"eb99c80687742bfa","name":"Zoë","revision":1,"ratings":[["mos","47ba32b125121c33",4]],"checksum":3852373941}""",
    "ratings-eb99c80687742bfa (1).json": """{"format":"lace-listen-ratings","version":1,"test":"a33254947d213c1e",
"rater":"eb99c80687742bfa","name":"Zoë","revision":2,
"ratings":[["mos","47ba32b125121c33",4],["mos","678dcc279b939a4f",1]],"checksum":2682175544}""",
}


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
        summary = summarise(scores, "xyz")
        means = scores.mean(2).T
        low, high = stats.ttest_1samp(means[1], 0).confidence_interval()
        assert summary["means"][1] == pytest.approx(
            {"system": "y", "mean": (low + high) / 2, "margin": (high - low) / 2}
        )
        pair = summary["pairs"][1]
        expected = stats.ttest_rel(means[0], means[2])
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

    @pytest.mark.parametrize("names", list(itertools.permutations(["r.json", "r (1).json", "r (2).json"])))
    def test_the_last_of_a_raters_saves_counts_once_whatever_its_name(self, tmp_path, names):
        saves = [saved("1", [1, 1], []), saved("1", [1, 1, 2, 2]), saved("1", [5, 1, 2, 2], revision=9)]
        for name, save in zip(names, saves, strict=True):
            (tmp_path / name).write_text(json.dumps(save))
        results = score_test(KEY, rating_files([tmp_path]))
        assert results["scales"]["mos"]["scores"] == {"1": [[5, 1], [2, 2]]}
        assert [f"same rater as {names[2]}, which is further on" in note for note in results["notes"]] == [True] * 2

    def test_of_a_session_that_went_two_ways_the_fuller_counts_and_a_tie_is_noted(self, folder):
        (folder / "3.json").write_text(json.dumps(saved("1", [1, 1, 1], [], revision=20)))
        (folder / "4.json").write_text(json.dumps(saved("2", [1, 1, 1, 1])))
        results = score_test(KEY, rating_files([folder]))
        assert results["scales"]["mos"]["scores"] == {"1": [[5, 4], [2, 2]], "2": [[4, 3], [3, 1]]}
        assert "same rater as 2.json, but has other scores" in results["notes"][0]

    def test_namesakes_both_count_and_are_told_apart_by_their_folders(self, folder, tmp_path):
        for rater, name in (("3", "Zoë Li"), ("4", "zoe\u0308  li")):
            (tmp_path / rater).mkdir()
            (tmp_path / rater / "r.json").write_text(json.dumps(saved(rater, [1, 2, 3, 4], name=name)))
            (folder / f"from {rater}").symlink_to(tmp_path / rater)
        (folder / "5.json").write_text(json.dumps(saved("5", [1], [], name="Ann")))
        results = score_test(KEY, rating_files([folder]))
        assert results["scales"]["mos"]["raters"] == 4
        (note,) = (note for note in results["notes"] if "same name" in note)
        assert note.startswith("from 3/r.json, from 4/r.json give the same name")

    def test_a_key_and_ratings_of_0_2_are_scored(self, tmp_path):
        (tmp_path / "key.json").write_text(KEY_OF_0_2)
        for name, text in RATINGS_OF_0_2.items():
            (tmp_path / name).write_text(text, "utf-8")
        results = score_test(Key.load(tmp_path / "key.json"), [tmp_path / name for name in RATINGS_OF_0_2])
        assert [row["mean"] for row in results["scales"]["mos"]["means"]] == [4, 1]
        assert results["scales"]["mos"]["raters"] == 1

    def test_names_stay_text_and_no_input_is_replaced(self, folder, tmp_path, capsys):
        (folder / "<img src=x>\x1b[2J.json").write_text("")
        command = ["score", folder, folder / "1.json", "--key", tmp_path / "key.json", "--force", "--json"]
        listen(*command, tmp_path / "out.json")
        printed = capsys.readouterr().out
        written = (tmp_path / "out.json").read_text()
        assert r"| \<b\>one\</b\> | two \| 2 | +2.00 ± 6.35 | 4.00 | 0.16 |" in printed
        assert r"\<img src=x\>\\x1b\[2J.json is left out" in printed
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
