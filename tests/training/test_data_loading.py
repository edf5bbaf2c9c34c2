"""What the trainers read: parquet in place, a part of a stream, long recordings and fresh phonemes."""

import io
import itertools
import shutil
from collections import Counter

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from lace_hf import LacePhonemeTokenizer
from lace_hf.audio.cells import encoded_audio
from lace_hf.audio.reader import read_mono
from lace_hf.data.rows import COLUMNS
from lace_hf.data.speech import load_speech
from lace_hf.data.token_sets import read_tokens
from lace_hf.training.codec.crops import CropRecipe, crop_batches
from lace_hf.training.codec.splits import load_splits
from lace_hf.training.recipe import read_recipe
from lace_hf.training.tts.recipe import TTSRecipe
from lace_hf.training.tts.task import TTSTask
from lace_hf.training.tts.utterances import with_phonemes
from tests.helpers.corpora import write_files
from tests.helpers.launching import CONFIGS
from tests.helpers.tiny_models import SMALL_MODEL, tiny_tts

RATE = 8000


def write_levels(folder, files, clips_per_file, clips_per_group=None):
    """A split in which clip n is a constant n / 1000, so that a crop tells which clip it is from."""
    (folder / "data/levels").mkdir(parents=True)
    for file in range(files):
        rows = []
        for number in range(file * clips_per_file, (file + 1) * clips_per_file):
            soundfile.write(wav := io.BytesIO(), np.full(80, number / 1000), RATE, "FLOAT", format="WAV")
            rows.append(dict.fromkeys(COLUMNS, str(number)) | {"audio": {"bytes": wav.getvalue(), "path": None}})
        pq.write_table(pa.Table.from_pylist(rows), folder / f"data/levels/{file}.parquet", clips_per_group)
    return folder


def levels(speech, batches, first=0, rank=0, world_size=1, **settings):
    """`(batches, 4)` the level of each crop, in thousandths."""
    crops = crop_batches(speech, CropRecipe(batch_size=4, seconds=0.01, **settings), RATE, 0, first, rank, world_size)
    return (1000 * torch.stack(list(itertools.islice(crops, batches))).mean((2, 3))).round().int().numpy()


class TestParquet:
    def test_the_rows_are_those_that_datasets_gives_and_nothing_is_copied(self, parquet, tmp_path, monkeypatch):
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        folder = shutil.copytree(parquet, tmp_path / "corpus")
        (folder / "data/test.clean/._resource.parquet").write_text("from a Mac")
        speech = load_speech(folder, "test.clean+dev.clean")
        rows = [row | {"audio": {"bytes": encoded_audio(row["audio"]), "path": row["audio"]["path"]}} for row in speech]
        assert not (tmp_path / "cache").exists()
        files = [f"{folder}/data/{split}/*.parquet" for split in ("test.clean", "dev.clean")]
        theirs = datasets.load_dataset("parquet", data_files=files, split="train")
        assert rows == list(theirs.cast_column("audio", datasets.Audio(decode=False)).select_columns(COLUMNS))

    def test_a_bad_file_is_named(self, tmp_path):
        path = write_levels(tmp_path, 1, 2) / "data/levels/0.parquet"
        pq.write_table(pq.read_table(path).drop_columns("audio"), path)
        with pytest.raises(
            ValueError, match=r"0\.parquet. It needs a header that has file_name or another column of audio"
        ):
            load_speech(tmp_path, "levels")
        path.write_bytes(path.read_bytes()[:100])
        with pytest.raises(ValueError, match=r"Cannot read .*0\.parquet"):
            load_speech(tmp_path, "levels")

    def test_a_read_serves_many_crops_and_every_clip_is_as_likely(self, tmp_path, monkeypatch):
        # The groups have 10, 10 and 2 clips.
        speech = load_speech(write_levels(tmp_path, 2, 22, 10), "levels")
        reads = []
        read = pq.ParquetFile.read_row_group
        monkeypatch.setattr(pq.ParquetFile, "read_row_group", lambda *a, **k: reads.append(a[1]) or read(*a, **k))
        sampled = levels(speech, 512)
        assert len(reads) <= sampled.size / 16
        assert set(sampled.flat) == set(range(44))
        assert np.mean(sampled % 22 >= 20) == pytest.approx(2 / 22, abs=0.06)
        np.testing.assert_array_equal(levels(speech, 10, first=59, workers=2), sampled[59:69])

    def test_a_voice_is_tuned_on_it(self, parquet, tmp_path):
        tiny_tts(**SMALL_MODEL | {"track_phonemes": False}).save_pretrained(tmp_path / "base")
        overrides = [f"model={tmp_path}/base", f"data.source={parquet}", "data.split=test", "data.speeds=[1,1.25]"]
        task = TTSTask(read_recipe(TTSRecipe, CONFIGS / "finetune-tts.yaml", overrides))
        assert set(task.utterances.rows["num_samples"]) == {20_000, 16_000}
        assert task.utterances[0]["audio"].std(-1).min() > 0.01


@pytest.mark.parametrize(("files", "world_size"), [(3, 2), (5, 3), (4, 2), (2, 3)])
def test_each_process_streams_its_own_files(files, world_size, tmp_path):
    speech = load_speech(write_levels(tmp_path, files, 4), "levels", streaming=True)
    sampled = [levels(speech, 3, rank=rank, world_size=world_size) for rank in range(world_size)]
    readers = Counter(file for each in sampled for file in set(each.flat[:] // 4))
    assert readers.total() == max(files, world_size)
    assert set(np.concatenate(sampled).flat) == set(range(4 * files))
    assert len({each.tobytes() for each in sampled}) == world_size


def test_only_the_main_process_streams_validation_clips(parquet, monkeypatch):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    for rank, count in enumerate([4, 0]):
        monkeypatch.setattr("torch.distributed.get_rank", lambda rank=rank: rank)
        assert len(load_splits(CropRecipe(str(parquet), streaming=True))[2]) == count


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("layout", ["openslr", "parquet"])
@pytest.mark.parametrize(
    ("split", "has_own_source", "clips"),
    [("dev.clean", False, 4), ("train+dev.clean", False, 16), ("train+validation", True, 16)],
)
def test_no_split_validates_on_its_training_clips(split, has_own_source, clips, layout, streaming, request):
    source = str(request.getfixturevalue(layout))
    other = source if has_own_source else None
    _, *splits = load_splits(
        CropRecipe(source, split, streaming=streaming, validation_source=other, validation_clips=2)
    )
    training, validation = ({row["id"] for row in rows} for rows in splits)
    assert (bool(validation), training & validation, len(training | validation)) == (True, set(), clips)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_subfolder_that_is_validated_on_is_not_trained_on(streaming, tmp_path):
    write_files(tmp_path, {name: np.zeros(80) for name in ("a/0.wav", "a/1.wav", "b/0.wav")})
    _, training, _ = load_splits(CropRecipe(str(tmp_path), streaming=streaming, validation_source=str(tmp_path / "b")))
    assert [row["id"] for row in training] == ["a/0", "a/1"]
    with pytest.raises(ValueError, match="is left to train on"):
        load_splits(CropRecipe(str(tmp_path), streaming=streaming, validation_source=str(tmp_path)))


class TestFewRecordings:
    def write_ramps(self, folder, *seconds):
        """Recording n rises from n / 10 by 0.1, so that no two samples in the folder are equal."""
        for number, length in enumerate(seconds):
            ramp = np.linspace(number / 10, (number + 1) / 10, round(length * RATE), endpoint=False)
            soundfile.write(folder / f"{number}.wav", ramp, RATE, "FLOAT")
        return str(folder)

    @pytest.mark.parametrize(("seconds", "held"), [([600], 30), ([60], 3), ([10], 2), ([60, 60], 3), ([5, 5], 5)])
    def test_only_a_little_is_held_out_and_all_the_rest_is_trained_on(self, seconds, held, tmp_path):
        _, *splits = load_splits(CropRecipe(self.write_ramps(tmp_path, *seconds)))
        training, validation = (np.concatenate([read_mono(row["audio"], RATE) for row in rows]) for rows in splits)
        assert (len(validation), len(training)) == (held * RATE, (sum(seconds) - held) * RATE)
        assert not np.isin(validation, training).any()

    def test_a_recording_in_pieces_is_drawn_as_often_as_a_whole_one(self, tmp_path):
        _, training, _ = load_splits(CropRecipe(self.write_ramps(tmp_path, 40, 40)))
        assert np.mean(levels(training, 50) < 100) == pytest.approx(0.5, abs=0.12)

    def test_one_that_is_too_short_or_unreadable_is_an_error(self, tmp_path):
        with pytest.raises(ValueError, match=r"Add more, or .* data\.validation_source"):
            load_splits(CropRecipe(self.write_ramps(tmp_path, 3)))
        (tmp_path / "0.wav").write_text("not audio")
        with pytest.raises(ValueError, match=r"Cannot read .*0\.wav"):
            load_splits(CropRecipe(str(tmp_path)))


@pytest.mark.parametrize("texts_per_process", [2, 10_000])
def test_phonemes_are_those_of_todays_text_front_end(texts_per_process, corpus, monkeypatch):
    monkeypatch.setattr("lace_hf.training.tts.utterances._TEXTS_PER_PROCESS", texts_per_process)

    def ids():
        rows = with_phonemes(read_tokens(corpus / "tokens")[0], LacePhonemeTokenizer(), 100, 1e9)
        # Joining sets flattens them, and `datasets` caches that too.
        return list(rows.select([1, 0]).flatten_indices()["input_ids"])

    before = ids()
    monkeypatch.setattr(LacePhonemeTokenizer, "tokenize", lambda *_, **__: ["a"])
    assert before != ids() == [[LacePhonemeTokenizer().get_vocab()["a"]]] * 2
