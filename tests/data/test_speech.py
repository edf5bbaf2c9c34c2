import io
import itertools
import json
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from fsspec.implementations.local import LocalFileSystem

from lace_hf.audio.reader import read_mono
from lace_hf.data.rows import COLUMNS
from lace_hf.data.speech import hub_id_of, load_speech
from lace_hf.training.codec.crops import CropRecipe, crop_batches
from lace_hf.training.codec.splits import load_splits
from tests.helpers.corpora import utterances
from tests.helpers.signals import speech


@pytest.fixture(params=["openslr", "parquet"])
def libritts(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def folder(tmp_path):
    for name in ("007/a.wav", "007/b.FLAC", "Zoë/a.wav"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, speech(8000)[:, None].repeat(1, 2), 16_000)
    (tmp_path / "007/._a.wav").write_bytes(b"not audio")
    return tmp_path


@pytest.mark.parametrize("streaming", [False, True])
def test_libritts(libritts, streaming):
    def speakers(split):
        return {row["speaker_id"] for row in load_speech(libritts, split, streaming=streaming)}

    assert speakers(None) == speakers("train") == {"10", "11", "12"}
    assert speakers("validation") == {"13"}
    assert speakers("dev-clean+test.clean") == {"13", "14"}
    row, (name, _, samples) = (
        next(iter(load_speech(libritts, "test", streaming=streaming))),
        utterances("test-clean")[0],
    )
    assert sorted(row) == sorted(COLUMNS)
    assert (row["id"], row["text_normalized"]) == (name, f"“Text” of {name}.")
    np.testing.assert_allclose(read_mono(row["audio"], 24_000), samples, atol=1e-4)
    with pytest.raises(FileNotFoundError, match=r"dev.other"):
        load_speech(libritts, "dev.other", streaming=streaming)


def test_a_bare_folder(folder):
    rows = list(load_speech(folder))
    assert [(row["id"], row["speaker_id"]) for row in rows] == [("007/a", "007"), ("007/b", "007"), ("Zoë/a", "Zoë")]
    assert read_mono(rows[0]["audio"], 24_000).shape == (12_000,)
    assert len(load_speech(folder, "007")) == 2


@pytest.mark.parametrize("delimiter", ",;\t")
def test_metadata_as_a_spreadsheet_saves_it(folder, delimiter):
    table = '\ufeffFile_Name,speaker_id,text_normalized\r\n\r\n007\\a.wav,007,"Yes, “NA”."\r\n,,\r\nZoë/a.wav , ,NA\r\n'
    (folder / "metadata.csv").write_bytes(table.replace(",", delimiter).replace(f"Yes{delimiter}", "Yes,").encode())
    rows = load_speech(folder)
    assert (list(rows["speaker_id"]), list(rows["text_normalized"])) == (["007", ""], ["Yes, “NA”.", "NA"])


@pytest.mark.parametrize("above", ["sep=;\n", "My corpus, 2026;\n;\n", ""])
def test_metadata_with_a_title_words_in_its_header_and_accents_from_macos(folder, above):
    (folder / "metadata.csv").write_text(above + "File Name;Speaker ID\nZoe\u0308/a.wav;1", encoding="utf-8")
    assert list(load_speech(folder)["speaker_id"]) == ["1"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"clip,text\n007/a.wav,Hi", "header that has file_name"),
        (b"file_name,text\n007/a.wav,Yes, please", "row 2: more cells"),
        (b'file_name,text\n007/a.wav,"Yes\n007/b.FLAC,No', "Cannot read"),
        (b"file_name,text\n,Hi", "row 2: file_name is empty"),
        (b"file_name\ngone.wav\nlost.wav", "names files that are not there, such as .*gone.wav"),
        (b"file_name,text\n007/a.wav,caf\xe9", "UTF-8"),
    ],
)
def test_bad_metadata_is_refused(folder, table, message):
    (folder / "metadata.csv").write_bytes(table)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_speech(folder)


def test_a_subfolder_keeps_its_rows_of_the_table(folder):
    (folder / "metadata.csv").write_text("file_name,transcription\n007/a.wav,One\nZoë/a.wav,Two", encoding="utf-8")
    assert list(load_speech(folder, "007")["text_normalized"]) == ["One"]


def test_only_libritts_is_credited_as_libritts(openslr, tmp_path):
    (tmp_path / "LibriSpeech/test-clean").mkdir(parents=True)
    assert [hub_id_of(folder) for folder in (openslr, tmp_path / "LibriSpeech")] == ["mythicinfinity/libritts", None]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load_speech(tmp_path / "lost")
    with pytest.raises(FileNotFoundError, match="holds no files"):
        load_speech(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"validation_speakers": ["007"]}, {"streaming": True}])
def test_validation_clips_are_never_trained_on(folder, settings):
    _, training, validation = load_splits(CropRecipe(str(folder), **settings))
    assert validation
    assert sorted(row["id"] for row in [*training, *validation]) == ["007/a", "007/b", "Zoë/a"]


@pytest.mark.parametrize("streaming", [False, True])
def test_batches_repeat_differ_by_rank_and_never_end(parquet, streaming):
    recipe = CropRecipe(str(parquet), streaming=streaming, batch_size=3, seconds=1.0, speed=[0.9, 1.1], gain_db=[-9, 0])
    _, training, validation = load_splits(recipe)
    assert {row["speaker_id"] for row in validation} == {"13"}

    def take(first=0, rank=0):
        return torch.stack(list(itertools.islice(crop_batches(training, recipe, 16_000, 0, first, rank, 2), 6)))

    assert take().shape == (6, 3, 1, 16_000)
    assert torch.equal(take(first=2), take(first=2))
    assert not torch.equal(take(), take(rank=1))
    assert not torch.equal(take(first=2)[:4], take()[:4]), "a resumed run must not see its first batches again"
    assert torch.equal(take(first=2)[:4], take()[2:]) != streaming
    recipe.workers = 2
    assert take().shape == (6, 3, 1, 16_000)


def test_links_tables_in_subfolders_and_twin_names(tmp_path):
    for name in ("elsewhere/a.wav", "data/two/b.wav", "data/two/b.flac"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "elsewhere/metadata.csv").write_text('Clips by file name\nfile_name, text\na.wav, "Hi, you"')
    (tmp_path / "data/one").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/two/loop").symlink_to(tmp_path / "data")
    rows = load_speech(tmp_path / "data")
    assert (list(rows["id"]), rows[0]["text_normalized"]) == (["one/a", "two/b.flac", "two/b.wav"], "Hi, you")
    (tmp_path / "data/two/c.wav").symlink_to(tmp_path / "elsewhere/a.wav")
    (tmp_path / "data/metadata.csv").write_text("file_name\none/a.wav\ntwo/c.wav")
    assert list(load_speech(tmp_path / "data/metadata.csv")["id"]) == ["one/a", "two/c"]
    assert list(load_speech(tmp_path / "data", "two")["id"]) == ["c"]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_the_other_tables_that_datasets_accepts(suffix, tmp_path, wav):
    row = {"file_name": "speech.wav", "speaker_id": 7, "text": "Un café.", "id": None}
    if suffix == "jsonl":
        (tmp_path / "metadata.jsonl").write_text(json.dumps(row, ensure_ascii=False) + "\r\n\r\n", "utf-8-sig")
    else:
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / "metadata.parquet")
    (clip,) = load_speech(tmp_path)
    assert (clip["id"], clip["speaker_id"], clip["text_normalized"]) == ("speech", "7", "Un café.")
    (tmp_path / "metadata.csv").write_text("file_name\nspeech.wav")
    with pytest.raises(ValueError, match="Keep only one"):
        load_speech(tmp_path)


def test_only_the_calling_thread_touches_a_streamed_file(parquet, monkeypatch):
    """A thread of Arrow's that holds a Python file when the interpreter ends aborts the process."""
    threads = set()

    class Watched(io.FileIO):
        def read(self, size=-1):
            threads.add(threading.get_ident())
            return super().read(size)

    monkeypatch.setattr(LocalFileSystem, "open", lambda _, path, *__, **___: Watched(path))
    assert len(list(load_speech(parquet, streaming=True))) == 12
    assert threads == {threading.get_ident()}
