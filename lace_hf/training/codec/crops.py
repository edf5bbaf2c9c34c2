"""Batches of random crops of speech."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import soxr
import torch
from torch.utils.data import DataLoader, IterableDataset

from ...audio.reader import AudioSource, mix_down, open_audio
from ...audio.samples import Samples
from ...data.rows import Row
from ...data.speech import LIBRITTS, Speech, row_groups, with_bytes
from ...data.unreadable import SkippedClip, try_read, warn_skipped
from .sounds import SoundsRecipe, mix_in_sounds

# One clip in a parquet file costs as much to read as its whole row group. So a group that is read gives a clip to each
# of this many batches.
_BATCHES_PER_READ = 16
# Successive batches come from different groups, in this many lanes. With 4 workers, each lane stays with one of them.
_LANES = 4
# So many unreadable clips in a row mean that the corpus itself is out of reach.
_MAX_TRIES = 100


@dataclass
class CropRecipe:
    """The speech to train on, and how it is cut and varied.

    Attributes:
        source, split, columns, streaming: As for `load_speech`.
        validation_source, validation_columns: Other speech to validate on.
        validation_speakers: Or speakers of `source` to hold out for that. With neither, a corpus validates on its
            own split for that, or holds out a twentieth of its clips, or of a long one if it has few.
        validation_clips: The most clips to validate on.
        batch_size: Crops per batch, on each process.
        seconds: The length of a crop. Shorter clips get silence after them.
        speaker_balance: 0 samples all clips equally often, and 1 all speakers. Not for streams.
        gain_db, speed, tilt: Ranges to sample from for each crop. A tilt of t is the filter 1 - t/z, at equal energy.
        sounds: Synthetic sounds that replace or join some crops.
        workers: Processes that read audio, for each training process.
    """

    source: str = LIBRITTS
    split: str | None = None
    columns: dict[str, str | None] = field(default_factory=dict)
    streaming: bool = False
    validation_source: str | None = None
    validation_columns: dict[str, str | None] = field(default_factory=dict)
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


def crop_batches(
    speech: Speech, recipe: CropRecipe, sampling_rate: int, seed: int, first: int, rank: int, world_size: int
) -> Iterator[torch.Tensor]:
    """`(batch, 1, samples)` crops without end, starting at batch number `first`.

    From a `Dataset`, a batch is a function of the seed, its number and the rank. A stream cannot seek, so it starts a
    new shuffle that is a function of the seed and `first`. A `Dataset` may have a `weight` for each row, where 1 is a
    whole clip.
    """
    cropper = _Cropper(recipe, sampling_rate)
    if isinstance(speech, datasets.IterableDataset):
        stream = _StreamedBatches(speech, cropper, [seed, first], rank, world_size)
        return iter(DataLoader(stream, batch_size=None, num_workers=recipe.workers))
    sampled: Any = _SampledBatches(speech, cropper, [seed, rank])
    return iter(DataLoader(sampled, batch_size=None, sampler=itertools.count(first), num_workers=recipe.workers))


@dataclass(frozen=True)
class _Cropper:
    recipe: CropRecipe
    sampling_rate: int

    def batch(self, rows: list[Row], spares: Iterator[Row], rng: np.random.Generator) -> torch.Tensor:
        """`(batch, 1, samples)`: a crop of each row, or of the next of `spares` where a row cannot be read."""
        varied = []
        for row in rows:
            crop = self._first_readable(itertools.chain([row], spares), rng)
            varied.append(self._vary(crop, rng))
        crops = np.stack(varied)
        if self.recipe.sounds != SoundsRecipe():
            crops = mix_in_sounds(crops, self.recipe.sounds, self.sampling_rate, rng)
        return torch.from_numpy(crops)[:, None]

    def _first_readable(self, rows: Iterator[Row], rng: np.random.Generator) -> Samples:
        for row in itertools.islice(rows, _MAX_TRIES):
            crop = try_read(row, self._cut, rng)
            if not isinstance(crop, SkippedClip):
                return crop
            warn_skipped(crop.id, crop.detail)
        raise ValueError("Next to none of the clips can be read. The warnings above say why.")

    def _cut(self, source: AudioSource, rng: np.random.Generator) -> Samples:
        length = round(self.recipe.seconds * self.sampling_rate)
        with open_audio(source) as audio:
            rate = round(audio.properties.sampling_rate * _uniform(rng, self.recipe.speed))
            samples = mix_down(audio.random_excerpt(math.ceil(length * rate / self.sampling_rate), rng))
        samples = soxr.resample(samples, rate, self.sampling_rate)[:length]
        return np.pad(samples, (0, length - len(samples)))

    def _vary(self, samples: Samples, rng: np.random.Generator) -> Samples:
        tilted = samples - _uniform(rng, self.recipe.tilt) * np.pad(samples[:-1], (1, 0))
        gain = 10 ** (_uniform(rng, self.recipe.gain_db) / 20) * (samples.std() + 1e-9) / (tilted.std() + 1e-9)
        return (gain * tilted).astype(np.float32)


def _uniform(rng: np.random.Generator, bounds: list[float]) -> float:
    return rng.uniform(min(bounds), max(bounds))


class _SampledBatches:
    def __init__(self, speech: datasets.Dataset, cropper: _Cropper, seed: list[int]) -> None:
        self.speech = speech
        self.cropper = cropper
        self.seed = seed
        columns = speech.with_format("arrow")
        weights = columns["weight"].to_numpy() if "weight" in speech.column_names else np.ones(len(speech))
        names = columns["speaker_id"].to_numpy().astype(str)
        _, speakers = np.unique(names, return_inverse=True)
        # An unknown speaker is never the same as another.
        speakers[names == ""] = speakers.max() + 1 + np.arange((names == "").sum())
        weights = weights * np.bincount(speakers, weights)[speakers] ** -cropper.recipe.speaker_balance
        self.probabilities = weights / weights.sum()
        self.groups = row_groups(speech)
        self.read_ahead: dict[int, tuple[int, list[Row]]] = {}

    def __getitem__(self, number: int) -> torch.Tensor:
        rng = np.random.default_rng([*self.seed, number])
        if self.groups is None:
            rows = [self.speech[int(pick)] for pick in self._picks(rng)]
        else:
            rows = self._from_groups(number)
        spares = (self.speech[int(self._picks(rng)[0])] for _ in itertools.count())
        return self.cropper.batch(rows, spares, rng)

    def _picks(self, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(len(self.probabilities), self.cropper.recipe.batch_size, p=self.probabilities)

    def _from_groups(self, number: int) -> list[Row]:
        """A row from each of some row groups. Every row is as likely as if it were sampled alone."""
        turn, lane = divmod(number, _LANES)
        read, offset = divmod(turn, _BATCHES_PER_READ)
        if lane not in self.read_ahead or self.read_ahead[lane][0] != read:
            rng = np.random.default_rng([*self.seed, read, 1 + lane])
            rows = [row for pick in self._picks(rng) for row in self._neighbours(pick, rng)]
            self.read_ahead[lane] = (read, rows)
        return self.read_ahead[lane][1][offset::_BATCHES_PER_READ]

    def _neighbours(self, pick: int, rng: np.random.Generator) -> list[Row]:
        assert self.groups is not None
        members = np.flatnonzero(self.groups == self.groups[pick])
        weights = self.probabilities[members]
        picks = rng.choice(members, _BATCHES_PER_READ, p=weights / weights.sum())
        rows = (self.speech[index] for index in picks.tolist())
        return list(map(with_bytes, rows))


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
            yield self.cropper.batch(batch, rows, rng)

    def _rows(self) -> Iterator[Row]:
        # `split_dataset_by_node` would have every process read every file, unless their numbers happen to divide.
        shards = min(self.world_size, self.speech.num_shards)
        own = self.speech.shard(shards, self.rank % shards, contiguous=False)
        for epoch in itertools.count():
            rows = iter(own.shuffle(generator=np.random.default_rng([*self.seed, epoch, self.rank])))
            # With fewer files than workers, some workers get nothing. They must stop, not spin.
            first = next(rows, None)
            if first is None:
                return
            yield first
            yield from rows
