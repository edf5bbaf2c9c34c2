import json
import shutil

import datasets
import pytest
import soundfile
import torch

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.data.batches import run_batch
from lace_hf.data.token_sets import read_tokens
from lace_hf.quantization.resolution import from_record
from tests.helpers import ROOT
from tests.helpers.corpora import TEXTS, tokenize, write_files
from tests.helpers.signals import speech
from tests.helpers.subprocesses import run_python


def test_tokenize_stores_the_tokens_and_how_they_were_made(corpus):
    (rows, record), codec = read_tokens(corpus / "tokens"), lace_hf.load_codec(corpus / "codec")
    options = record["options"]
    assert (options["compression_rate"], options["anchor_layer"], record["aligned"]) == (0.7, 2, True)
    assert record["fingerprint"] == codec.fingerprint()
    assert str(corpus) not in json.dumps(record)
    clip = torch.from_numpy(read_mono(corpus / "audio/1.wav", 24_000))
    tokens = lace_hf.union_align(codec.encode(clip[None, None], **options))
    assert (rows[1]["audio_codes"], rows[1]["durations"]) == (
        tokens.audio_codes[0].tolist(),
        tokens.durations[0].tolist(),
    )
    assert (rows[1]["text"], rows[1]["speaker_id"], rows[1]["num_samples"]) == (TEXTS[1], "0", 8000)
    assert datasets.load_dataset(str(corpus / "tokens"), split="train").to_list() == rows.to_list()


def test_tokenize_resumes_and_keeps_other_tokens_safe(corpus, tmp_path):
    first, second, _ = sorted((tokenize(corpus, tmp_path / "tokens", "--clips-per-file 2") / "data").iterdir())
    second.unlink()
    with pytest.raises(ValueError, match="lacks 1 of its 3 files"):
        read_tokens(tmp_path / "tokens")
    written = first.stat().st_mtime_ns
    resumed = tokenize(corpus, tmp_path / "tokens", "--clips-per-file 2")
    assert read_tokens(resumed)[0].to_list() == read_tokens(corpus / "tokens")[0].to_list()
    assert first.stat().st_mtime_ns == written
    with pytest.raises(SystemExit, match="differ in options"):
        tokenize(corpus, tmp_path / "tokens", "--compression-rate 0.5")
    with pytest.raises(SystemExit, match="holds no tokens"):
        tokenize(corpus, tmp_path)


def test_tokenize_lists_unreadable_clips_and_notices_changed_data(corpus, tmp_path, capsys):
    shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
    (tmp_path / "audio/1.wav").write_text("not audio")
    for _ in range(2):
        assert list(read_tokens(tokenize(tmp_path, tmp_path / "new"))[0]["id"]) == ["0", "2", "3", "4"]
        warnings = capsys.readouterr().err
        assert "clip 1 is left out. Cannot read 1.wav as audio" in warnings
        assert "1 clip had none" in warnings
    lonely = tokenize(tmp_path, tmp_path / "t[1]", "--clips-per-file 1")
    assert len(read_tokens(lonely)[0]) == 4
    shutil.copy(corpus / "audio/1.wav", tmp_path / "audio")
    assert read_tokens(tokenize(tmp_path, tmp_path / "new"))[0].to_list() == read_tokens(corpus / "tokens")[0].to_list()
    shutil.copy(corpus / "audio/2.wav", tmp_path / "audio/3.wav")
    with pytest.raises(SystemExit, match="audio that has changed"):
        tokenize(tmp_path, tmp_path / "new")
    table = tmp_path / "audio/metadata.csv"
    table.write_text(table.read_text().replace("first", "corrected"))
    with pytest.raises(SystemExit, match="differ in data"):
        tokenize(tmp_path, tmp_path / "new")


def test_batches_hold_clips_of_like_length_and_rows_keep_their_order(corpus, tmp_path, monkeypatch):
    shutil.copytree(corpus / "codec", tmp_path / "codec")
    (tmp_path / "audio").mkdir()
    for index, samples in enumerate([9600, 3200, 32_000, 9920, 3520, 8960, 9280]):
        soundfile.write(tmp_path / f"audio/{index}.wav", speech(samples, 9000 * index), 24_000)
    alone = read_tokens(tokenize(tmp_path, tmp_path / "alone"))[0].to_list()
    batches, encode = [], lace_hf.LaceCodecModel.encode

    def watched(codec, audio, mask, batched, **options):
        batches.append((mask.sum(-1).tolist(), batched))
        return encode(codec, audio, mask, batched=batched, **options)

    monkeypatch.setattr(lace_hf.LaceCodecModel, "encode", watched)
    rows, record = read_tokens(tokenize(tmp_path, tmp_path / "together", "--batch-size 3"))
    assert batches == [([3200, 3520], True), ([8960, 9280, 9600], True), ([9920], False), ([32_000], False)]
    assert record["batched"]
    assert rows.to_list() == alone

    batches.clear()
    monkeypatch.setattr("lace_hf.data.token_sets.default_batch_size", lambda _: None)  # As on a GPU.
    monkeypatch.setattr("lace_hf.data.batches.BATCH_SECONDS", 0.8)
    assert read_tokens(tokenize(tmp_path, tmp_path / "by-seconds"))[0].to_list() == alone
    assert [lengths for lengths, _ in batches] == [[3200, 3520], [8960, 9280], [9600], [9920], [32_000]]


def test_a_bad_clip_costs_its_batch_nothing(corpus, tmp_path, monkeypatch, capsys):
    shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
    soundfile.write(tmp_path / "audio/1.wav", 3e38 * speech(8000), 24_000, "FLOAT")
    (tmp_path / "audio/2.wav").write_text("not audio")
    monkeypatch.setattr("lace_hf.data.batches._POOL_SAMPLES", 20_000)
    rows, _ = read_tokens(tokenize(tmp_path, tmp_path / "new", "--batch-size 8"))
    assert capsys.readouterr().err.count("is left out") == 2
    assert rows.to_list() == read_tokens(corpus / "tokens")[0].select([0, 3, 4]).to_list()


def test_a_refused_batch_or_one_that_is_too_large_is_tried_again_in_halves():
    def work(clips):
        if "bad" in clips:
            raise ValueError("refused")
        if len(clips) > 2 or "huge" in clips:
            raise torch.OutOfMemoryError
        return [(clip, len(clips)) for clip in clips]

    assert run_batch(work, ["a", "b"]) == [("a", 2), ("b", 2)]
    assert run_batch(work, ["a", "bad", "b"]) == [("a", 1), "refused", ("b", 1)]
    assert run_batch(work, list("abc")) == [("a", 1), ("b", 2), ("c", 2)]
    with pytest.raises(torch.OutOfMemoryError):
        run_batch(work, ["a", "huge"])


def test_a_set_resumes_with_another_batch_size_but_never_mixes_exact_and_batched(corpus, tmp_path, monkeypatch):
    batched = tokenize(corpus, tmp_path / "batched", "--clips-per-file 3 --batch-size 8")
    min(batched.glob("data/*")).unlink()
    with pytest.raises(SystemExit, match="in batches"):
        tokenize(corpus, batched, "--clips-per-file 3 --batch-size 1")
    assert read_tokens(tokenize(corpus, batched, "--clips-per-file 3"))[1]["batched"]
    min(batched.glob("data/*")).unlink()
    assert len(read_tokens(tokenize(corpus, batched, "--clips-per-file 3 --batch-size 2"))[0]) == 5

    before_batches = shutil.copytree(corpus / "tokens", tmp_path / "old")
    record = json.loads((before_batches / "lace_tokens.json").read_text())
    del record["batched"]
    (before_batches / "lace_tokens.json").write_text(json.dumps(record))
    min(before_batches.glob("data/*")).unlink()
    with pytest.raises(SystemExit, match="clip by clip"):
        tokenize(corpus, before_batches, "--batch-size 2")
    monkeypatch.setattr("lace_hf.data.token_sets.default_batch_size", lambda _: None)  # As on a GPU.
    rows, record = read_tokens(tokenize(corpus, before_batches))
    assert (rows.to_list(), record["batched"]) == (read_tokens(corpus / "tokens")[0].to_list(), False)


@pytest.mark.parametrize("streaming", [False, True])
def test_any_dataset_is_tokenized_and_resumes_only_with_the_same_audio(streaming, tiny, tmp_path):
    def clips(*starts):
        rows = [{"audio": {"array": speech(4000, start).numpy(), "sampling_rate": 24_000}} for start in starts]
        dataset = datasets.Dataset.from_list(rows)
        return dataset.to_iterable_dataset() if streaming else dataset

    def tokenized(source):
        lace_hf.tokenize_corpus(source, tmp_path, tiny, align=False, clips_per_file=2)
        return read_tokens(tmp_path)[0].to_list()

    rows = tokenized(clips(9000, 20_000, 30_000))
    assert [row["id"] for row in rows] == ["0", "1", "2"]
    expected = tiny.encode(speech(4000, 30_000)[None, None], compression_rate=0.7, anchor_layer=2)
    assert rows[2]["audio_codes"] == expected.audio_codes[0].tolist()
    assert datasets.load_dataset(str(tmp_path), split="train").to_list() == rows
    first, second = sorted(tmp_path.glob("data/*"))
    written, _ = first.stat().st_mtime_ns, second.unlink()
    assert tokenized(lace_hf.load_speech(clips(9000, 20_000, 30_000))) == rows
    assert first.stat().st_mtime_ns == written
    for starts, message in [((9000, 21_000, 30_000), "audio that has changed"), ((9000, 20_000), "longer|in data")]:
        with pytest.raises(FileExistsError, match=message):
            tokenized(clips(*starts))


@pytest.mark.parametrize(
    ("flags", "keywords"), [("", {}), ("--flat", {"flat": True}), ("--no-layerwise", {"layerwise": False})]
)
def test_the_function_gives_the_tokens_of_the_command(flags, keywords, corpus, tmp_path):
    by_command, record = read_tokens(tokenize(corpus, tmp_path / "command", flags))
    lace_hf.tokenize_corpus(corpus / "audio", tmp_path / "function", corpus / "codec", **keywords)
    by_function, other = read_tokens(tmp_path / "function")
    assert (by_function.to_list(), other) == (by_command.to_list(), record)


def test_the_codec_of_a_tts_model_makes_the_tokens_which_that_model_reads(corpus, tmp_path):
    codec = lace_hf.load_tts("lace-mini-tts").codec
    lace_hf.tokenize_corpus(corpus / "audio", tmp_path, codec)
    assert from_record(read_tokens(tmp_path)[1]["options"]) == codec.config.options()
    assert codec.config.options().compression_rate != 0.7


def test_a_set_that_began_with_the_codecs_own_options_goes_on_with_them(corpus, tiny, tmp_path):
    lace_hf.tokenize_corpus(corpus / "audio", tmp_path, tiny, clips_per_file=2, options=tiny.config.options())
    rows = read_tokens(tmp_path)[0].to_list()
    next((tmp_path / "data").iterdir()).unlink()
    lace_hf.tokenize_corpus(corpus / "audio", tmp_path, tiny, clips_per_file=2)
    assert read_tokens(tmp_path)[0].to_list() == rows


def test_a_stream_that_breaks_off_is_no_finished_set(parquet, tiny, tmp_path):
    whole = lace_hf.load_speech(parquet, "test", streaming=True)
    first = list(whole.take(3))

    def broken():
        yield from first
        raise ConnectionError

    with pytest.raises(ConnectionError):
        lace_hf.tokenize_corpus(datasets.IterableDataset.from_generator(broken), tmp_path, tiny, clips_per_file=2)
    with pytest.raises(ValueError, match="lacks the end of its corpus"):
        read_tokens(tmp_path)
    assert lace_hf.tokenize_corpus(whole, tmp_path, tiny, clips_per_file=2).clips == 4


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3"])
def test_a_set_of_an_earlier_release_never_takes_in_another_corpus(release, tmp_path):
    tokens = shutil.copytree(ROOT / f"tests/fixtures/{release}/tokens", tmp_path / "tokens")
    rows, record = read_tokens(tokens)
    write_files(tmp_path, {"audio/other.wav": speech(4000).numpy()})
    with pytest.raises(FileExistsError, match="differ in data"):
        lace_hf.tokenize_corpus(tmp_path / "audio", tokens, "lace-mini", **record["options"])
    assert read_tokens(tokens)[0].to_list() == rows.to_list()


def test_a_set_of_the_vbr_of_0_3_opens_but_does_not_go_on(tmp_path):
    stored = ROOT / "tests/fixtures/0.3"
    tokens = shutil.copytree(stored / "quiet-tokens", tmp_path / "tokens")
    write_files(tmp_path, {"quiet/clip.wav": 0.01 * speech(6000).numpy()})
    mimi = lace_hf.load_codec(stored / "mimi")

    def tokenized(**options):
        return lace_hf.tokenize_corpus(tmp_path / "quiet", tokens, mimi, bandwidth=1.1, **options)

    assert len(read_tokens(tokens)[0]) == 1
    next(tokens.glob("data/*")).unlink()
    with pytest.raises(FileExistsError, match=r"may lack quiet sound.*remove it"):
        tokenized()
    assert not list(tokens.glob("data/*"))
    shutil.rmtree(tokens)
    assert tokenized().clips == 1
    next(tokens.glob("data/*")).unlink()
    assert tokenized().clips == 1
    with pytest.raises(FileExistsError, match=r"differ in options: .*vbr=True"):
        tokenized(vbr=False)


def test_without_datasets_the_package_imports_and_names_the_extra():
    script = """
import sys
sys.modules["datasets"] = None
from lace_hf import *
import lace_hf
for name in ("load_speech", "tokenize_corpus"):
    try:
        getattr(lace_hf, name)
    except ModuleNotFoundError as error:
        print(error)
"""
    assert run_python("-c", script).stdout.count('pip install ".[train]"') == 2


def test_a_run_that_gave_no_rows_does_not_block_its_folder(corpus, tmp_path):
    write_files(tmp_path, {"audio/a.wav": (corpus / "audio/0.wav").read_bytes()})
    write_files(tmp_path, {"audio/metadata.csv": "file_name,channel\na.wav,1"})
    job = (tmp_path / "audio", tmp_path / "tokens", corpus / "codec")
    with pytest.raises(ValueError, match="None of the clips"):
        lace_hf.tokenize_corpus(*job)
    assert lace_hf.tokenize_corpus(*job, columns={"channel": None}).clips == 1
