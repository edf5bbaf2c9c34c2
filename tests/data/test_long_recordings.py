"""`--max-seconds`, and spans on their way through the commands and the trainers."""

import itertools
import tracemalloc

import numpy as np
import pytest
import soundfile

from lace_hf import load_speech, tokenize_corpus
from lace_hf.audio.reader import read_mono
from lace_hf.codec.pauses import cut_at_pauses
from lace_hf.data.token_sets import read_tokens
from lace_hf.evaluation.corpus import Corpus
from lace_hf.training.codec.crops import CropRecipe, crop_batches
from lace_hf.training.codec.splits import load_splits
from lace_hf.training.recipe import read_recipe
from lace_hf.training.tts.recipe import TTSRecipe
from lace_hf.training.tts.task import TTSTask
from tests.helpers.corpora import clock, heard, tokenize, write_files
from tests.helpers.launching import CONFIGS
from tests.helpers.recordings import recording, voice
from tests.helpers.tiny_models import SMALL_MODEL, tiny_tts


def talk(rate, turns=4):
    """Speech for 2.4 s and then a pause of 0.6 s, over and over in faint noise."""
    samples = np.tile(np.pad(voice(2.4, rate), (0, round(0.6 * rate))), turns)
    return samples + np.random.default_rng(0).normal(0, 1e-3, len(samples)).astype(np.float32)


class TestCutting:
    @pytest.mark.parametrize(("kind", "rate"), [("wav", 24_000), ("mp3", 44_100)])
    def test_the_cuts_are_in_pauses_and_no_sample_is_lost(self, kind, rate, tmp_path):
        (path := tmp_path / f"talk.{kind}").write_bytes(
            recording(talk(rate, 8), rate, kind, {"wav": "pcm_s16le", "mp3": "libmp3lame"}[kind])
        )
        pieces = list(cut_at_pauses(path, rate, 7))
        np.testing.assert_array_equal(np.concatenate([each.samples for each in pieces]), read_mono(path, rate))
        assert all(1.75 <= each.end - each.start == pytest.approx(len(each.samples) / rate) for each in pieces)
        assert max(len(each.samples) for each in pieces) <= 7 * rate
        assert all(2.45 < each.start % 3 < 2.95 for each in pieces[1:])
        assert sum(len(each.samples) for each in cut_at_pauses(path, 16_000, 7)) == 24 * 16_000

    @pytest.mark.parametrize("level", [0, 0.1])
    @pytest.mark.parametrize("samples", [16_001, 50_000])
    def test_audio_without_pauses_is_cut_too_and_leaves_no_scrap(self, level, samples, tmp_path):
        write_files(tmp_path, {"a.wav": np.random.default_rng(0).normal(0, level, samples)})
        lengths = [len(each.samples) for each in cut_at_pauses(tmp_path / "a.wav", 8000, 2)]
        assert (sum(lengths), min(lengths) >= 4000, max(lengths) <= 16_000) == (samples, True, True)

    def test_memory_does_not_grow_with_the_recording(self, tmp_path):
        def peak(turns):
            soundfile.write(tmp_path / "talk.wav", talk(8000, turns), 8000)
            tracemalloc.start()
            assert sum(1 for _ in cut_at_pauses(tmp_path / "talk.wav", 8000, 5)) >= turns / 2
            return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

        assert peak(60)[0] < 1.3 * peak(6)[0]


def test_tokenize_cuts_only_what_has_no_text_and_resumes(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("lace_hf.data.token_plan._BYTES_PER_FILE", 100_000)
    tiny.save_pretrained(tmp_path / "codec")
    table = "file_name,id,text,start,end\ntalk.wav,long,,3,12\ntalk.wav,read,Words.,0,5\ntalk.wav,short,,0,1"
    write_files(tmp_path / "audio", {"talk.wav": talk(8000), "metadata.csv": table})
    rows, record = read_tokens(tokenize(tmp_path, tmp_path / "tokens", "--max-seconds 4"))
    assert list(rows["id"]) == ["long_0000", "long_0001", "long_0002", "read", "short"]
    assert list(rows["source_id"]) == ["long"] * 3 + ["read", "short"]
    assert (list(rows["start"]), list(rows["end"])[2:]) == ([3, *rows["end"][:2], 0, 0], [12, 5, 1])
    assert [round(24_000 * (row["end"] - row["start"])) for row in rows] == list(rows["num_samples"])
    assert (record["max_seconds"], len(record["files"])) == (4, 2)

    # A piece has the tokens of the span that its row names.
    spans = "".join(f"\ntalk.wav,{row['start']},{row['end']}" for row in rows)
    write_files(tmp_path / "audio", {"spans.csv": f"file_name,start,end{spans}"})
    tokenize_corpus(tmp_path / "audio/spans.csv", tmp_path / "spans", tiny, **record["options"])
    assert list(read_tokens(tmp_path / "spans")[0]["audio_codes"]) == list(rows["audio_codes"])

    first, second = sorted(tmp_path.glob("tokens/data/*"))
    written, _ = first.stat().st_mtime_ns, second.unlink()
    with pytest.raises(SystemExit, match="differ in max_seconds"):
        tokenize(tmp_path, tmp_path / "tokens", "--max-seconds 5")
    assert read_tokens(tokenize(tmp_path, tmp_path / "tokens", "--max-seconds 4"))[0].to_list() == rows.to_list()
    assert first.stat().st_mtime_ns == written


def test_a_recording_that_breaks_off_leaves_no_pieces(tiny, tmp_path):
    data = recording(talk(8000), 8000, "wav", "pcm_s16le")
    write_files(tmp_path / "audio", {"broken.wav": data[:-30_000], "whole.wav": talk(8000, 1)})
    report = tokenize_corpus(tmp_path / "audio", tmp_path / "tokens", tiny, max_seconds=4, batch_size=2)
    assert (report.clips, [name for name, _ in report.unreadable]) == (1, ["broken"])


class TestSpansReach:
    COLUMNS = (("start", "from"), ("end", "to"), ("text", "words"))

    @pytest.fixture
    def folder(self, tmp_path):
        rows = "".join(f"\na.wav,{start},{start + 1},1,Hello there." for start in (2, 4, 6))
        return write_files(
            tmp_path / "audio", {"a.wav": clock(10), "metadata.csv": f"file,from,to,channel,words{rows}"}
        )

    def test_the_evaluation(self, folder):
        clips = list(Corpus(folder, columns=dict(self.COLUMNS)).clips(8000))
        np.testing.assert_array_equal(clips[1].audio, clock(10)[32_000:40_000, 1])

    def test_the_codec_trainer(self, folder):
        recipe = CropRecipe(str(folder), columns=dict(self.COLUMNS), seconds=0.5, batch_size=8)
        _, training, validation = load_splits(recipe)
        assert sorted(heard(training) + heard(validation)) == [(2, 3, 1), (4, 5, 1), (6, 7, 1)]
        crops = next(crop_batches(training, recipe, 8000, 0, 0, 0, 1))
        assert set((100 * crops.double() - 50 + 5e-5).floor().unique().tolist()) == {row[0] for row in heard(training)}

    def test_the_tts_trainer(self, folder, tmp_path):
        tiny_tts(**SMALL_MODEL | {"track_phonemes": False}).save_pretrained(tmp_path / "base")
        overrides = [f"model={tmp_path}/base", f"data.source={folder}", "data.speeds=[1,1.25]"]
        overrides += [f"data.columns.{key}={name}" for key, name in self.COLUMNS]
        task = TTSTask(read_recipe(TTSRecipe, CONFIGS / "finetune-tts.yaml", overrides))
        assert set(task.utterances.rows["num_samples"]) == {24_000, 19_200}
        assert set((100 * task.utterances[0]["audio"][:, 9600] - 50).floor().tolist()) <= {2, 4, 6}

    def test_a_token_set_which_notices_when_one_changes(self, folder, tiny, tmp_path):
        tiny.save_pretrained(tmp_path / "codec")
        flags = f"--columns {','.join(itertools.starmap('{}={}'.format, self.COLUMNS))}"
        rows, _ = read_tokens(tokenize(tmp_path, tmp_path / "tokens", flags))
        assert (list(rows["num_samples"]), rows[0]["text"]) == ([24_000] * 3, "Hello there.")
        assert list(rows["id"]) == list(load_speech(folder, columns=dict(self.COLUMNS))["id"])
        with pytest.raises(SystemExit, match="differ in data"):
            tokenize(tmp_path, tmp_path / "tokens", flags + ",channel=")
