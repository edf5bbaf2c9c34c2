"""Batches of random crops of speech."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import soxr
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

from lace_hf.audio import Samples, mix_down, open_audio
from lace_hf.data.speech import LIBRITTS, Speech, has_libritts_splits, load_speech

from .sounds import SoundsRecipe, mix_in_sounds
from .unreadable import batch_of_readable, finite, reading


@dataclass
class CropRecipe:
    """The speech to train on, and how it is cut and varied.

    Attributes:
        source, split, streaming: As for `load_speech`.
        validation_source: Other speech to validate on.
        validation_speakers: Or speakers of `source` to set aside for that. With neither, LibriTTS validates on
            dev-clean, and a folder sets a twentieth of its clips aside.
        validation_clips: The most clips to validate on.
        batch_size: Crops per batch, on each process.
        seconds: The length of a crop. Shorter clips get silence after them.
        speaker_balance: 0 draws all clips equally often, and 1 all speakers. Not for streams.
        gain_db, speed, tilt: Ranges to draw from for each crop. A tilt of t is the filter 1 - t/z, at equal energy.
        sounds: Synthetic sounds that replace or join some crops.
        workers: Processes that read audio, for each training process.
    """

    source: str = LIBRITTS
    split: str | None = None
    streaming: bool = False
    validation_source: str | None = None
    validation_speakers: list[str] = field(default_factory=list)
    validation_clips: int = 32
    batch_size: int = 16
    seconds: float = 1.0
    speaker_balance: float = 0.0
    gain_db: list[float] = field(default_factory=lambda: [0.0, 0.0])
    speed: list[float] = field(default_factory=lambda: [1.0, 1.0])
    tilt: list[float] = field(default_factory=lambda: [0.0, 0.0])
    sounds: SoundsRecipe = field(default_factory=SoundsRecipe)
    workers: int = 0

    def __post_init__(self) -> None:
        if min(self.batch_size, self.validation_clips) < 1 or self.seconds <= 0:
            raise ValueError("data.batch_size, data.validation_clips and data.seconds must be positive.")
        if self.streaming and (self.speaker_balance or self.validation_speakers):
            raise ValueError("data.speaker_balance and data.validation_speakers need data.streaming=false.")
        if self.validation_source and self.validation_speakers:
            raise ValueError("Give data.validation_source or data.validation_speakers, not both.")


def load_splits(recipe: CropRecipe) -> tuple[Speech, list[dict[str, Any]]]:
    """The speech to train on, and the rows to validate on. No clip is in both."""
    if recipe.validation_speakers:
        speech = load_speech(recipe.source, recipe.split)
        speakers = list(speech["speaker_id"])
        if missing := set(recipe.validation_speakers) - set(speakers):
            raise ValueError(f"data.validation_speakers names speakers that the data lacks: {sorted(missing)}.")
        return _set_aside(speech, np.isin(speakers, recipe.validation_speakers), recipe)
    source = recipe.validation_source or recipe.source
    if has_libritts_splits(source) or recipe.validation_source:
        validation = load_speech(source, "validation" if has_libritts_splits(source) else None, recipe.streaming)
        rows = list(itertools.islice(validation.shuffle(seed=0), recipe.validation_clips))
        return load_speech(recipe.source, recipe.split, recipe.streaming), rows
    speech = load_speech(recipe.source, recipe.split)
    count = min(math.ceil(len(speech) / 20), recipe.validation_clips)
    return _set_aside(speech, np.random.default_rng(0).permutation(len(speech)) < count, recipe)


def _set_aside(speech: Speech, is_aside: np.ndarray, recipe: CropRecipe) -> tuple[Speech, list[dict[str, Any]]]:
    if is_aside.all():
        raise ValueError(f"No clip of {recipe.source} is left to train on beside those for validation.")
    return speech.select(np.flatnonzero(~is_aside)), list(
        speech.select(is_aside.nonzero()[0][: recipe.validation_clips])
    )


def crop_batches(
    speech: Speech, recipe: CropRecipe, sampling_rate: int, seed: int, first: int, rank: int, world_size: int
) -> Iterator[torch.Tensor]:
    """`(batch, 1, samples)` crops without end, starting at batch number `first`.

    From a `Dataset`, a batch is a function of the seed, its number and the rank. A stream cannot seek, so it starts a
    new shuffle that is a function of the seed and `first`.
    """
    cropper = _Cropper(recipe, sampling_rate)
    if isinstance(speech, datasets.IterableDataset):
        stream = _StreamedBatches(speech, cropper, [seed, first], rank, world_size)
        return iter(DataLoader(stream, batch_size=None, num_workers=recipe.workers))
    drawn: Any = _DrawnBatches(speech, cropper, [seed, rank])
    return iter(DataLoader(drawn, batch_size=None, sampler=itertools.count(first), num_workers=recipe.workers))


@dataclass(frozen=True)
class _Cropper:
    recipe: CropRecipe
    sampling_rate: int

    def batch(self, rows: list[dict[str, Any]], rng: np.random.Generator) -> torch.Tensor:
        crops = np.stack([self._vary(self._cut(row, rng), rng) for row in rows])
        if self.recipe.sounds != SoundsRecipe():
            crops = mix_in_sounds(crops, self.recipe.sounds, self.sampling_rate, rng)
        return torch.from_numpy(crops)[:, None]

    def _cut(self, row: dict[str, Any], rng: np.random.Generator) -> Samples:
        length = round(self.recipe.seconds * self.sampling_rate)
        with reading(row), open_audio(row["audio"]) as audio:
            rate = round(audio.properties.sampling_rate * _draw(rng, self.recipe.speed))
            samples = mix_down(finite(audio.random_excerpt(math.ceil(length * rate / self.sampling_rate), rng)))
        samples = soxr.resample(samples, rate, self.sampling_rate)[:length]
        return np.pad(samples, (0, length - len(samples)))

    def _vary(self, samples: Samples, rng: np.random.Generator) -> Samples:
        tilted = samples - _draw(rng, self.recipe.tilt) * np.pad(samples[:-1], (1, 0))
        gain = 10 ** (_draw(rng, self.recipe.gain_db) / 20) * (samples.std() + 1e-9) / (tilted.std() + 1e-9)
        return (gain * tilted).astype(np.float32)


def _draw(rng: np.random.Generator, bounds: list[float]) -> float:
    return rng.uniform(min(bounds), max(bounds))


class _DrawnBatches:
    def __init__(self, speech: datasets.Dataset, cropper: _Cropper, seed: list[int]) -> None:
        self.speech, self.cropper, self.seed = speech, cropper, seed
        speakers = list(speech["speaker_id"])
        clips = Counter(speakers)
        weights = np.array([clips[speaker] ** -cropper.recipe.speaker_balance for speaker in speakers])
        self.chances = weights / weights.sum()

    def __getitem__(self, number: int) -> torch.Tensor:
        rng = np.random.default_rng([*self.seed, number])
        picks = rng.choice(len(self.chances), self.cropper.recipe.batch_size, p=self.chances)
        return batch_of_readable(
            lambda rows: self.cropper.batch(rows, rng),
            [self.speech[int(pick)] for pick in picks],
            lambda: self.speech[int(rng.choice(len(self.chances), p=self.chances))],
        )


@dataclass
class _StreamedBatches(IterableDataset[torch.Tensor]):
    speech: datasets.IterableDataset
    cropper: _Cropper
    seed: list[int]
    rank: int
    world_size: int

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = torch.utils.data.get_worker_info()
        rng = np.random.default_rng([*self.seed, self.rank, worker.id if worker else 0])
        rows = self._rows()
        while batch := list(itertools.islice(rows, self.cropper.recipe.batch_size)):
            yield batch_of_readable(lambda some: self.cropper.batch(some, rng), batch, lambda: next(rows))

    def _rows(self) -> Iterator[dict[str, Any]]:
        for epoch in itertools.count():
            shuffled = self.speech.shuffle(generator=np.random.default_rng([*self.seed, epoch]))
            rows = iter(split_dataset_by_node(shuffled, self.rank, self.world_size))
            # With fewer files than workers, some workers get nothing. They must stop, not spin.
            if (first := next(rows, None)) is None:
                return
            yield first
            yield from rows
