"""Token sets that several processes write, that grow, and what their rows keep."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import datasets
import pyarrow.parquet as pq
import pytest

import lace_hf
from lace_hf.data.batches import ClipCoder
from lace_hf.data.token_sets import read_tokens
from tests.helpers import ROOT
from tests.helpers.corpora import clock, tar_bytes, tokenize, wav_bytes, write_files
from tests.helpers.signals import speech
from tests.helpers.subprocesses import run_python


@pytest.fixture
def coded(monkeypatch):
    """The id of each clip that is coded."""
    ids, rows = [], ClipCoder.rows

    def watched(coder, clips, progress):
        ids.extend(clip["id"] for clip in clips)
        return rows(coder, clips, progress)

    monkeypatch.setattr(ClipCoder, "rows", watched)
    return ids


def rows_of(folder):
    return datasets.load_dataset(str(folder), split="train").to_list()


def test_shards_in_any_order_make_the_set_of_one_process(corpus, tmp_path, coded, capsys):
    for shard in ("2/3", "0/3", "2/3"):
        tokenize(corpus, tmp_path, f"--clips-per-file 1 --shard {shard}")
    assert coded == ["2", "0", "3"]
    assert "still lacks 2 of its 5 files" in capsys.readouterr().out
    with pytest.raises(FileNotFoundError):
        rows_of(tmp_path)
    with pytest.raises(ValueError, match="lacks 2 of its 5 files"):
        read_tokens(tmp_path)
    report = lace_hf.tokenize_corpus(corpus / "audio", tmp_path, corpus / "codec", shard=(1, 3))
    assert (report.clips, report.without_text) == (2, 1)
    assert rows_of(tmp_path) == rows_of(corpus / "tokens")


@pytest.mark.parametrize("shard", ["3/3", "1", "-1/2", "0/0", "a/b"])
def test_a_shard_that_does_not_exist(shard, corpus, tmp_path):
    with pytest.raises(ValueError, match="from 0 to N - 1"):
        lace_hf.tokenize_corpus(corpus / "audio", tmp_path / "tokens", corpus / "codec", shard=shard)
    assert not (tmp_path / "tokens").exists()


def test_a_rank_needs_no_peer(corpus, tmp_path):
    words = f"-m lace_hf tokenize {corpus}/audio {tmp_path}/tokens --model {corpus}/codec --clips-per-file 3".split()
    launched = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    assert "2 clips in this shard" in run_python(*words, **launched).stdout
    assert [path.name for path in tmp_path.glob("tokens/data/*")] == ["train-00001.parquet"]


def test_two_writers_never_code_one_file(corpus, tiny, tmp_path, coded, monkeypatch, capsys):
    both_code, rows = threading.Barrier(2, timeout=60), ClipCoder.rows

    def together(coder, clips, progress):
        if clips:
            both_code.wait()
        return rows(coder, clips, progress)

    monkeypatch.setattr(ClipCoder, "rows", together)
    with ThreadPoolExecutor(2) as threads:
        job = (lace_hf.tokenize_corpus, corpus / "audio", tmp_path, tiny)
        runs = [threads.submit(*job, clips_per_file=3) for _ in range(2)]
    assert [run.result().clips for run in runs] == [5, 5]
    assert sorted(coded) == list("01234")
    assert "Another process is coding" in capsys.readouterr().err


def test_a_corpus_that_has_grown_or_was_mended_codes_only_what_is_new(tiny, tmp_path, coded):
    def tokenized(names, files):
        write_files(tmp_path / "audio", {f"{name}.wav": speech(3000).numpy() for name in files})
        write_files(tmp_path / "audio", {"metadata.csv": "file_name\n" + "".join(f"{name}.wav\n" for name in names)})
        coded.clear()
        return lace_hf.tokenize_corpus(tmp_path / "audio", tmp_path / "tokens", tiny, clips_per_file=2)

    assert [name for name, _ in tokenized("bdf", "bf").unreadable] == ["d"]
    assert [row["id"] for row in rows_of(tmp_path / "tokens")] == list("bf")
    assert tokenized("abcdf", "acd") == (5, 5, [])
    assert sorted(coded) == list("acd")
    assert [row["id"] for row in rows_of(tmp_path / "tokens")] == list("bdfac")
    with pytest.raises(FileExistsError, match="lacks 1 of its clips, such as f"):
        tokenized("abcd", "")
    (tmp_path / "tokens/data/train-00001.parquet").unlink()
    assert (tokenized("abcd", "").clips, coded) == (4, [])
    assert (tokenized("abcdf", "").clips, coded) == (5, ["f"])


def test_an_unreadable_clip_may_be_deleted(tiny, tmp_path, capsys):
    write_files(tmp_path / "audio", {"a.wav": speech(3000).numpy(), "b.wav": "junk"})
    assert len(lace_hf.tokenize_corpus(tmp_path / "audio", tmp_path / "tokens", tiny).unreadable) == 1
    (tmp_path / "audio/b.wav").unlink()
    assert lace_hf.tokenize_corpus(tmp_path / "audio", tmp_path / "tokens", tiny) == (1, 1, [])
    assert "no longer has 1 clip" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [({"a.wav": speech(4000).numpy()}, "a is audio that has changed"), ({"a.txt": "No."}, "text of a")],
)
def test_the_last_shard_names_a_clip_that_changed_after_it_was_coded(tiny, tmp_path, change, message):
    def tokenized(shard):
        return lace_hf.tokenize_corpus(tmp_path / "audio", tmp_path / "tokens", tiny, clips_per_file=1, shard=shard)

    write_files(tmp_path / "audio", {"a.wav": speech(3000).numpy(), "b.wav": speech(3000).numpy(), "a.txt": "Yes."})
    tokenized("0/2")
    write_files(tmp_path / "audio", change)
    with pytest.raises(FileExistsError, match=f"train-00000.parquet .* {message}"):
        tokenized("1/2")
    (tmp_path / "tokens/data/train-00000.parquet").unlink()
    assert tokenized(None).clips == 2


def test_a_copy_of_the_corpus_is_the_same_and_other_audio_of_the_same_size_is_not(tiny, tmp_path, coded):
    def tokenized(wav, folder):
        write_files(tmp_path / folder, {"0.tar": tar_bytes({"a.wav": wav})})
        return lace_hf.tokenize_corpus(tmp_path / folder, tmp_path / "tokens", tiny)

    wav = wav_bytes(clock(1))  # Written once, as a WAV file of floats notes the time.
    assert tokenized(wav, "here") == tokenized(wav, "there")
    assert coded == ["a"]
    with pytest.raises(FileExistsError, match="audio that has changed"):
        tokenized(wav_bytes(-clock(1)), "here")


def test_rows_keep_their_origin_and_the_columns_of_the_source(tiny, tmp_path):
    write_files(tmp_path, {"private/call.wav": clock(3)})
    shared = {"audio_filepath": str(tmp_path / "private/call.wav"), "duration": 1}
    rows = [
        shared | {"offset": 0.5, "channel": 1, "lang": "de", "snr": 3, "speed": "fast", "notes": f"{tmp_path}/a.txt"},
        shared | {"offset": 2, "snr": 4.5, "tags": {"noisy": True}},
    ]
    lace_hf.tokenize_corpus(write_files(tmp_path / "lists", {"manifest.json": rows}), tmp_path / "tokens", tiny)
    first, second = rows_of(tmp_path / "tokens")
    origin = {"recording": "call.wav", "channels": [1], "start": 0.5, "end": 1.5, "fingerprint": tiny.fingerprint()}
    assert (origin | {"lang": "de", "snr": 3, "corpus_speed": "fast", "tags": None}).items() <= first.items()
    assert (second["channels"], second["snr"], json.loads(second["tags"])) == (None, 4.5, {"noisy": True})
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("tokens/**/*") if path.is_file())
    assert os.fsencode(tmp_path.name) not in stored + repr(first).encode()


def test_a_set_of_0_3_grows(tmp_path, coded):
    stored = ROOT / "tests/fixtures"
    tokens = shutil.copytree(stored / "0.3/voice-tokens", tmp_path / "tokens")
    audio = shutil.copytree(stored / "0.1-training/speech", tmp_path / "speech")
    before = read_tokens(tokens)[0].to_list()
    codec = lace_hf.load_tts(stored / "0.3/tts").codec
    for path in tokens.glob("data/*"):  # A checkout has other times than those that 0.3 noted.
        table = pq.read_table(path)
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | {b"lace_audio_crc32": b""}), path)
    table = (audio / "metadata.csv").read_text().rstrip() + "\nnew.wav,c,five"
    lace_hf.tokenize_corpus(write_files(audio, {"new.wav": speech(3000).numpy(), "metadata.csv": table}), tokens, codec)
    *old, new = rows_of(tokens)
    assert (coded, new["text"]) == (["new"], "five")
    assert [{name: row[name] for name in before[0]} for row in old] == before
