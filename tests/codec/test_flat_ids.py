"""Flat ids."""

import json
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lace_hf
from lace_hf import LaceTokens, flatten_tokens, unflatten_tokens
from lace_hf.cli.main import run
from lace_hf.data.token_sets import read_tokens, tokenize_corpus
from tests.helpers.tiny_models import HOP

SIZE, LONGEST = 32, 4
VOCABULARY = 4 * SIZE + LONGEST
START = [0, SIZE, 2 * SIZE, 3 * SIZE]
sequences = st.lists(st.integers(0, VOCABULARY - 1) | st.integers(4 * SIZE, VOCABULARY - 1), max_size=60).map(
    START.__add__
)


def frames_of(ids):
    return lace_hf.expand_codes(unflatten_tokens(ids, SIZE, 4, LONGEST))[0]


def read_by_the_manual(ids):
    frames, previous = [[None] * 4], -1
    for each in ids:
        layer, code = divmod(each, SIZE)
        steps = each - 4 * SIZE + 1 if layer >= 4 else layer <= previous
        frames += [list(frames[-1]) for _ in range(steps)]
        if (previous := layer if layer < 4 else -1) >= 0:
            frames[-1][layer] = code
    return frames if previous >= 0 else frames[:-1]


def test_the_order_and_the_ids_are_as_documented():
    tokens = LaceTokens(torch.tensor([[[1, 2, 0], [3, 4, 5]]]), torch.tensor([[[3, 3, 0], [1, 3, 2]]]))
    assert flatten_tokens(tokens, 10)[0].tolist() == [1, 13, 14, 21, 2, 20, 15, 21]


def test_plain_codes_are_interleaved_without_waits():
    codes = torch.randint(SIZE, (1, 4, 9))
    (ids,) = flatten_tokens(lace_hf.from_codes(codes), SIZE)
    assert ids.equal((codes[0].T + torch.tensor(START)).flatten())


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 4), st.floats(0.25, 1), st.integers(0, 99))
def test_unflattening_restores_the_tokens(lengths, layers, rate, seed):
    generator = torch.Generator().manual_seed(seed)
    latents = torch.randn(len(lengths), max(lengths), 3, generator=generator)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = lace_hf.quantize(latents, torch.randn(layers, SIZE, 3, generator=generator), mask, compression_rate=rate)
    ids = flatten_tokens(tokens, SIZE)
    assert [(each < layers * SIZE).sum() for each in ids] == (tokens.durations > 0).sum((1, 2)).tolist()
    restored = unflatten_tokens(ids, SIZE, layers, LONGEST)
    assert restored.audio_codes.equal(tokens.audio_codes)
    assert restored.durations.equal(tokens.durations)


@given(ids=sequences)
def test_after_the_start_any_ids_decode_as_the_manual_says(tiny, ids):
    tokens, expected = unflatten_tokens(ids, SIZE, 4, LONGEST), read_by_the_manual(ids)
    assert lace_hf.expand_codes(tokens)[0].T.tolist() == expected
    assert tokens.durations.max() <= LONGEST
    assert tiny.decode(**tokens).audio_values.shape == (1, 1, HOP * len(expected))


@given(sequences, sequences)
def test_joined_sequences_are_their_frames_joined(first, second):
    assert frames_of(first + second).equal(torch.cat([frames_of(first), frames_of(second)], -1))


@given(sequences, st.integers(0, VOCABULARY - 1), sequences)
def test_a_wrong_id_does_not_outlast_each_layers_next_code(before, wrong, after):
    right = frames_of(after)
    assert frames_of([*before, wrong, *after])[:, -right.shape[1] :].equal(right)


@pytest.mark.parametrize("form", [list, torch.tensor, lambda rows: torch.tensor(rows, dtype=torch.int32).numpy()])
def test_ids_come_in_any_form(form):
    assert unflatten_tokens(form([[1, 34], [3, 44]]), SIZE, 2).audio_codes.tolist() == [[[1], [2]], [[3], [12]]]
    assert unflatten_tokens(form([1, 34]), SIZE, 2).audio_codes.tolist() == [[[1], [2]]]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 34, 68], "the id 68, but the vocabulary is 0 to 67"),
        ([[1, 34], [1, -100]], "Item 1 holds the id -100"),
        *((ids, "does not start with one id for each of 2 layers") for ids in ([], [1], [1, 2], [34, 1], [1, 64, 34])),
        ([1.0, 2.0], "ids are integers"),
        ([[[1, 34]]], "must be one sequence"),
        (None, "must be a sequence"),
        ("12", "must be a sequence"),
    ],
)
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        unflatten_tokens(ids, SIZE, 2, LONGEST)


def test_codes_of_a_larger_codebook_are_refused():
    with pytest.raises(ValueError, match="Is codebook_size that of their model"):
        flatten_tokens(lace_hf.from_codes(torch.tensor([[[SIZE]]])), SIZE)


def test_tokenize_stores_them(tiny, openslr, tmp_path):
    tiny.save_pretrained(tmp_path / "model")
    command = ["tokenize", str(openslr), str(tmp_path / "tokens"), "--model", str(tmp_path / "model")]
    run([*command, "--flat"])
    record = json.loads((tmp_path / "tokens/lace_tokens.json").read_text())
    assert (record["version"], record["ids_version"], record["vocab_size"]) == (3, 2, VOCABULARY)
    assert (record["aligned"], record["options"]) == (False, vars(tiny.config.options()))
    for row in datasets.load_dataset(str(tmp_path / "tokens"), split="train"):
        tokens = unflatten_tokens(row["input_ids"], SIZE, 4)
        assert (tokens.audio_codes.tolist(), tokens.durations.tolist()) == ([row["audio_codes"]], [row["durations"]])
    with pytest.raises(SystemExit, match="flat ids"):
        run(command)
    with pytest.raises(SystemExit, match="Name both"):
        run(["tokenize", str(openslr), "--flat"])


def test_an_unfinished_set_of_old_ids_is_upgraded_and_finished(tiny, openslr, tmp_path):
    def tokenize(name):
        tokenize_corpus(openslr, tmp_path / name, tiny, align=False, clips_per_file=5, flat=True)
        rows, record = read_tokens(tmp_path / name)
        return rows.to_list(), record

    _, record = expected = tokenize("new")
    shutil.copytree(tmp_path / "new", tmp_path / "old")
    *files, last = sorted(tmp_path.glob("old/data/*"))
    last.unlink()
    for table, path in zip(map(pq.read_table, files), files, strict=True):
        stale = pa.array([[7]] * len(table), table.field("input_ids").type)
        pq.write_table(table.set_column(table.column_names.index("input_ids"), "input_ids", stale), path)
    old = {key: value for key, value in record.items() if key != "ids_version"}
    (tmp_path / "old/lace_tokens.json").write_text(json.dumps(old | {"version": 1, "vocab_size": SIZE * LONGEST}))
    assert files
    assert tokenize("old") == expected
