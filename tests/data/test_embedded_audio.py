"""Corpora that hold their audio: parquet files, WebDataset shards and the sets of `datasets`."""

import pickle

import datasets
import pyarrow as pa
import pytest

from lace_hf import load_speech
from lace_hf.data.repositories import splits_of_shards
from tests.helpers.corpora import clock, heard, labels, parquet_bytes, tar_bytes, wav_bytes, write_files

WAV, LEFT = wav_bytes(clock(1)), clock(1)[:, 0]
CELLS = {
    "cell": {"bytes": WAV, "path": "/elsewhere/x.wav"},
    "bytes": WAV,
    "array": {"array": LEFT.tolist(), "sampling_rate": 8000},
    "channels": {"array": clock(1).T.tolist(), "sampling_rate": 8000, "path": None},
    "bare array": LEFT.tolist(),
    "path": "a.wav",
    "cell with a path": {"bytes": None, "path": "a.wav"},
}
both_ways = pytest.mark.parametrize("streaming", [False, True])


def shard(*texts, **columns):
    return parquet_bytes([{"audio": CELLS["cell"], "text": text} | columns for text in texts], row_group_size=1)


def texts(*arguments, **options):
    return [row["text_normalized"] for row in load_speech(*arguments, **options)]


@both_ways
@pytest.mark.parametrize("form", CELLS)
@pytest.mark.parametrize("kind", ["parquet", "dataset"])
def test_each_form_of_audio(kind, form, streaming, tmp_path, monkeypatch):
    rows = [{"wav": CELLS[form], "sentence": "Text.", "speaker_id": n, "sampling_rate": 8000} for n in (0, 7)]
    monkeypatch.chdir(write_files(tmp_path, {"a.wav": WAV, "data/train-00000-of-00001.parquet": parquet_bytes(rows)}))
    source = "data/train-00000-of-00001.parquet" if kind == "parquet" else datasets.Dataset.from_list(rows)
    speech = load_speech(source, streaming=streaming)
    assert isinstance(speech, datasets.IterableDataset) == streaming
    for each in (speech, load_speech(speech), pickle.loads(pickle.dumps(speech))):
        assert [row[1:] for row in labels(each)] == [("0", "Text."), ("7", "Text.")]
        assert heard(each) == [(0, 1, 0 if "array" in form else 0.5)] * 2


@both_ways
def test_a_dataset_whose_audio_feature_would_decode(streaming):
    table = pa.Table.from_pylist([{"speech": CELLS["cell"], "id": n, "text": str(n)} for n in range(4)])
    dataset = datasets.Dataset(table).cast_column("speech", datasets.Audio(sampling_rate=16_000)).select([3, 1])
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([1]))
    speech = load_speech(dataset.to_iterable_dataset(2) if streaming else dataset.with_format("torch"))
    assert (labels(speech), heard(speech)) == ([("3", "", "3"), ("1", "", "1")], [(0, 1, 0.5)] * 2)
    assert [texts(splits, split, streaming=streaming) for split in (None, "test+train")] == [
        ["3", "1"],
        ["1", "3", "1"],
    ]


def test_the_audio_of_a_dataset_is_not_copied():
    long = wav_bytes(clock(9))
    source = datasets.Dataset.from_list([{"audio": b""}] * 1200 + [{"audio": long}])
    before = pa.total_allocated_bytes()
    speech = load_speech(source)
    assert pa.total_allocated_bytes() - before < len(long) / 2
    assert heard(speech.shuffle(seed=0).filter(lambda name: name == "1200", input_columns="id")) == [(0, 9, 0.5)]


@both_ways
def test_times_beside_embedded_audio_are_ambiguous(streaming, tmp_path):
    write_files(tmp_path, {"0.parquet": shard("A", begin_time=0.25, end_time=0.5)})
    with pytest.raises(ValueError, match="To read that, give --columns start=begin_time,end=end_time"):
        texts(tmp_path, streaming=streaming)
    for columns, part in [
        ({"start": "begin_time", "end": "end_time"}, (0.25, 0.5)),
        ({"start": "", "end": ""}, (0, 1)),
    ]:
        speech = load_speech(tmp_path, None, columns, streaming)
        assert heard(speech) == heard(load_speech(speech)) == [(*part, 0.5)]


def test_two_columns_of_audio_are_ambiguous(tmp_path):
    write_files(tmp_path, {"0.parquet": parquet_bytes([{"clean": CELLS["array"], "noisy": CELLS["cell"]}])})
    with pytest.raises(ValueError, match="clean and noisy could each be the audio"):
        load_speech(tmp_path)
    assert heard(load_speech(tmp_path, columns={"audio": "clean"})) == [(0, 1, 0)]


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("data/train-00000-of-00001.parquet", "train"),
        ("data/other-00000-of-00002-0a1b.parquet", "other"),
        ("data/dev.clean/dev.clean-00000-of-00004.parquet", "dev.clean"),
        ("de/test-00000-of-00001.parquet", "de/test"),
        ("de/validation/0000.parquet", "de/validation"),
        ("train/shard-000017.tar", "train"),
        ("test-000017.tar", "test"),
        ("shard-000017.tar", "train"),
    ],
)
def test_a_path_names_its_split(path, split):
    assert splits_of_shards([path])[split] == [path]


def test_languages_are_groups_of_splits(tmp_path):
    names = ["de/train", "de/test", "en/train"]
    write_files(tmp_path, {f"{name}-00000-of-00001.parquet": shard(name) for name in names})
    assert [texts(tmp_path, split) for split in ("de", "de/test", "en+de")] == [names[:1], names[1:2], names[::-2]]
    assert texts(tmp_path) == names[::2], "as `datasets` takes them"
    card = """---
configs:
- config_name: german
  default: true
  data_files:
  - {split: train, path: de/train-*}
  - {split: holdout, path: [de/test-*]}
- {config_name: all, data_files: "**/train-*"}
---"""
    write_files(tmp_path, {"README.md": card})
    assert [texts(tmp_path, split) for split in (None, "german/holdout", "all")] == [names[:1], names[1:2], names[::2]]


@both_ways
def test_webdataset_shards(streaming, tmp_path):
    first = {"x/1.wav": WAV, "x/1.txt": b"One.\n", "x/1.json": b'{"speaker": 5, "wav": "gone.wav", "duration": 0.9}'}
    second = {"README": b"", "._2.flac": b"", "2.json": b'{"id": "two", "text": "Two."}', "2.flac": WAV}
    write_files(tmp_path, {"shard-0.tar": tar_bytes(first), "shard-1.tar": tar_bytes(second)})
    speech = load_speech(tmp_path, streaming=streaming)
    assert (labels(speech), heard(speech)) == ([("x/1", "5", "One."), ("two", "", "Two.")], [(0, 1, 0.5)] * 2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.tar": tar_bytes({"a.wav": WAV, "metadata.csv": b""})}, "holds metadata.csv. Unpack it"),
        ({"a.tar": tar_bytes({"a.wav": WAV})[:2000]}, "Cannot read .*a.tar"),
        ({"a.tar": tar_bytes({"a.wav": WAV}), "manifest.json": None}, "manifest.json would be ignored"),
    ],
)
def test_an_archive_that_is_no_whole_shard_is_refused(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_speech(write_files(tmp_path, files))


@both_ways
def test_a_shard_may_mix_formats_but_not_scatter_a_sample(streaming, tmp_path):
    files = {"a.wav": WAV, "a.txt": b"One", "b.flac": WAV, "b.txt": b"Two"}
    scattered = {name: files[name] for name in ("a.wav", "b.flac", "a.txt", "b.txt")}
    write_files(tmp_path, {"mixed.tar": tar_bytes(files), "scattered.tar": tar_bytes(scattered)})
    assert heard(load_speech(tmp_path / "mixed.tar", streaming=streaming)) == [(0, 1, 0.5)] * 2
    with pytest.raises(ValueError, match="files of a are not neighbours"):
        texts(tmp_path / "scattered.tar", streaming=streaming)


def test_sources_of_other_kinds_are_told_what_to_do(tmp_path):
    datasets.Dataset.from_list([{"audio": WAV}]).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match="load_from_disk"):
        load_speech(tmp_path)
    with pytest.raises(ValueError, match="not list"):
        load_speech(["a.wav"])
