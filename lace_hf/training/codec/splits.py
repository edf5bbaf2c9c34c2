"""Which speech a codec trains on, and which it validates on."""

import functools
import io
import itertools
import math
from collections.abc import Iterator

import datasets
import numpy as np
import pyarrow as pa
import soundfile
from torch import distributed

from ...audio.reader import AudioSource, open_audio, read_mono
from ...audio.samples import Samples
from ...data.repositories import is_on_hub
from ...data.rows import Row
from ...data.speech import CELL, Speech, load_speech, splits_of, with_bytes
from ...data.splits import kind_of, matching_splits
from ...data.unreadable import SkippedClip, try_read, warn_skipped
from .crops import CropRecipe

VALIDATION_SECONDS = 15
"""Validation uses no more of a clip than this."""

# A folder holds out one clip in this many.
_ONE_IN = 20
_SCHEMA = pa.schema({"audio": CELL, "id": pa.string(), "speaker_id": pa.string(), "weight": pa.float64()})


def load_splits(recipe: CropRecipe) -> tuple[Speech, Speech, list[Row]]:
    """All the speech of `source`, the part to train on, and the rows to validate on, which that part never has."""
    if validation := _validation_split(recipe):
        # The larger download comes first, so that a lack of room for it shows at once.
        speech = load_speech(recipe.source, recipe.split, recipe.columns, recipe.streaming)
        return speech, *_set_apart(speech, _validation_rows(*validation, recipe), recipe)
    speech = load_speech(recipe.source, recipe.split, recipe.columns, recipe.streaming and is_on_hub(recipe.source))
    if isinstance(speech, datasets.IterableDataset):
        rows = list(itertools.islice(speech, recipe.validation_clips))
        return speech, *_set_apart(speech, rows, recipe)
    return speech, *_split(speech, recipe)


def validation_audio(rows: list[Row], sampling_rate: int) -> Iterator[Samples]:
    """The `(samples,)` start of each row that can be read."""
    for row in rows:
        audio = try_read(row, read_mono, sampling_rate)
        if isinstance(audio, SkippedClip):
            warn_skipped(audio.id, audio.detail)
        else:
            yield audio[: VALIDATION_SECONDS * sampling_rate]


def _split(speech: datasets.Dataset, recipe: CropRecipe) -> tuple[datasets.Dataset, list[Row]]:
    if recipe.validation_speakers:
        speakers = list(speech["speaker_id"])
        if missing := set(recipe.validation_speakers) - set(speakers):
            raise ValueError(f"data.validation_speakers names speakers that the data lacks: {sorted(missing)}.")
        return _hold_out(speech, np.isin(speakers, recipe.validation_speakers), recipe)
    held_out = _held_out_mask(len(speech), recipe)
    pieces = []
    if len(speech) < _ONE_IN:
        # A whole recording would be too much of so few, so only some pieces of it are held out.
        pieces = _pieces(speech[int(held_out.argmax())], recipe, is_alone=len(speech) == 1)
    if pieces:
        others = [with_bytes(row) | {"weight": 1.0} for row in itertools.compress(speech, ~held_out)]
        held_out = np.pad(_held_out_mask(len(pieces), recipe), (len(others), 0))
        # One table for each, as a single Arrow array holds at most 2 GB.
        speech = datasets.Dataset(pa.concat_tables([pa.Table.from_pylist([row], _SCHEMA) for row in others + pieces]))
    return _hold_out(speech, held_out, recipe)


def _validation_split(recipe: CropRecipe) -> tuple[str, str | None] | None:
    """The source and the split to validate on, unless some of the training speech must be held out."""
    if recipe.validation_source:
        found = matching_splits(splits_of(recipe.validation_source, recipe.validation_columns), "validation")
        return recipe.validation_source, "+".join(found) or None
    splits = splits_of(recipe.source, recipe.columns)
    names = [name for each in (recipe.split or "train").split("+") for name in matching_splits(splits, each)]
    # Any other split may be the one for validation, or have its clips, as Common Voice's `validated` does.
    are_for_training = all(kind_of(name) == "train" for name in names)
    if recipe.validation_speakers or not names or not are_for_training:
        return None
    group, slash, _ = names[0].rpartition("/")
    found = matching_splits(splits, f"{group}{slash}validation")
    return (recipe.source, "+".join(found)) if found else None


def _set_apart(speech: Speech, rows: list[Row], recipe: CropRecipe) -> tuple[Speech, list[Row]]:
    """The speech without these rows, and the rows. Even another source may lie within that of the speech."""
    cells = [row["audio"] for row in rows]
    if isinstance(speech, datasets.IterableDataset):
        training = speech.filter(functools.partial(_is_not_among, cells))
        if next(iter(training), None) is None:
            raise _nothing_left(recipe)
        return training, rows
    held_out = np.array([cell in cells for batch in speech.iter(1000) for cell in batch["audio"]])
    return _hold_out(speech, held_out, recipe)[0], rows


def _is_not_among(cells: list[AudioSource], row: Row) -> bool:
    return row["audio"] not in cells


def _validation_rows(source: str, split: str | None, recipe: CropRecipe) -> list[Row]:
    # Only the main process validates. The others need not download a split that no training clip is in.
    is_main = not distributed.is_initialized() or distributed.get_rank() == 0
    if recipe.streaming and not (is_main or recipe.validation_source):
        return []
    columns = recipe.validation_columns if recipe.validation_source else recipe.columns
    validation = load_speech(source, split, columns, recipe.streaming)
    return list(itertools.islice(validation.shuffle(seed=0), recipe.validation_clips))


def _held_out_mask(total: int, recipe: CropRecipe) -> np.ndarray:
    return np.random.default_rng(0).permutation(total) < min(math.ceil(total / _ONE_IN), recipe.validation_clips)


def _hold_out(speech: datasets.Dataset, held_out: np.ndarray, recipe: CropRecipe) -> tuple[datasets.Dataset, list[Row]]:
    if held_out.all():
        raise _nothing_left(recipe)
    held = speech.select(np.flatnonzero(held_out)[: recipe.validation_clips])
    return speech.select(np.flatnonzero(~held_out)), list(held)


def _nothing_left(recipe: CropRecipe) -> ValueError:
    return ValueError(
        f"No speech of {recipe.source} is left to train on beside that for validation. "
        "Add more, or validate on other speech with data.validation_source."
    )


def _pieces(row: Row, recipe: CropRecipe, is_alone: bool) -> list[Row]:
    """A recording in pieces of at least two crops, which together weigh one clip. Empty, if it should stay whole."""
    samples = try_read(row, lambda cell: read_mono(cell, _sampling_rate(cell)))
    if isinstance(samples, SkippedClip):
        if is_alone:
            raise ValueError(f"The only clip, {samples.id}, cannot be used. {samples.detail}")
        return []
    rate = _sampling_rate(row["audio"])
    seconds = len(samples) / rate
    count = int(seconds / max(2 * recipe.seconds, min(seconds / _ONE_IN, VALIDATION_SECONDS)))
    if count < 2 or (seconds <= 2 * VALIDATION_SECONDS and not is_alone):
        return []
    pieces = []
    for number, piece in enumerate(np.array_split(samples, count), 1):
        wav = io.BytesIO()
        soundfile.write(wav, piece, rate, "FLOAT", format="WAV")
        cell = {"bytes": wav.getvalue(), "path": row["audio"]["path"]}
        pieces.append(row | {"audio": cell, "id": f"{row['id']}, piece {number}", "weight": 1 / count})
    return pieces


def _sampling_rate(source: AudioSource) -> int:
    with open_audio(source) as audio:
        return audio.properties.sampling_rate
