"""Batches of tokenized utterances for TTS, each with a reference from another utterance of its speaker."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ...audio.reader import AudioSource, read_mono
from ...audio.samples import Samples
from ...codec.modeling_lace_codec import LaceCodecModel
from ...data.batches import ClipCoder
from ...quantization.segments import stack_padded
from ...tts.tokenization_lace import LacePhonemeTokenizer
from .aligner import ForcedAligner, Row

_TEXTS_PER_PROCESS = 2_000


@dataclass
class UtteranceRecipe:
    """The tokens to train on, and how they are batched.

    Attributes:
        tokens: A folder of `lace tokenize`.
        source, split, columns: Clips with texts, as for `load_speech`. Without `tokens`, they are tokenized in memory,
            which suits up to a few hours. With `tokens`, they are the audio of those, which `decoder` needs.
        speeds: If given, each training clip of `source` is used at each of these speeds, where 1 is its own.
        validation_tokens: Another folder of tokens, to validate on. Without it, `validation_clips` are held out.
        validation_clips: The most clips to validate on. 0 trains on every clip, and validates on none.
        batch_positions: The most positions in a batch on each process, padding included.
        max_seconds: Longer utterances are left out.
        reference_dropout: The fraction of utterances that get no reference, so that the model can speak without one.
        default_speaker: If given, only this speaker's utterances get none, so it is the voice without a reference.
        align_by: For `track_phonemes`: `"latents"`, or `"codes"`, which needs far more speech.
        workers: Processes that make batches, for each training process.
    """

    tokens: str | None = None
    source: str | None = None
    split: str | None = None
    columns: dict[str, str | None] = field(default_factory=dict)
    speeds: list[float] = field(default_factory=list)
    validation_tokens: str | None = None
    validation_clips: int = 64
    batch_positions: int = 8000
    max_seconds: float = 30.0
    reference_dropout: float = 0.1
    default_speaker: str | None = None
    align_by: str = "codes"
    workers: int = 0


def with_phonemes(
    rows: datasets.Dataset, tokenizer: LacePhonemeTokenizer, max_phonemes: int, max_samples: float
) -> datasets.Dataset:
    """The rows that can be trained on, with `input_ids`. The others are counted in a message.

    Phonemes are never cached. They depend on espeak-ng, its data, several libraries and our own rules, and no key
    covers all of those.
    """
    tokenizer("1")  # An error here is the language's, and not that of a clip.

    def phonemes(text: str) -> dict[str, Any]:
        try:
            ids = tokenizer(text)["input_ids"]
        except ValueError:
            ids = []
        return {"input_ids": ids, "num_phonemes": len(ids)}

    # Several voices often say one text.
    distinct, text_of_row = np.unique(np.array([text or "" for text in rows["text"]], object), return_inverse=True)

    features = datasets.Features(input_ids=datasets.List(datasets.Value("int32")), num_phonemes=datasets.Value("int64"))
    mapped = datasets.Dataset.from_dict({"text": distinct.tolist()}).map(
        phonemes,
        input_columns="text",
        remove_columns="text",
        features=features,
        keep_in_memory=True,
        load_from_cache_file=False,
        num_proc=min(len(distinct) // _TEXTS_PER_PROCESS, os.cpu_count() or 1) or None,
        desc="Phonemizing",
    )
    # A new set has the fingerprint of its content, so what `datasets` caches downstream follows the phonemes too.
    texts = datasets.Dataset(mapped.data.table.take(text_of_row))
    counts = np.asarray(texts["num_phonemes"])
    samples = np.asarray(rows["num_samples"])
    no_text = counts == 0
    is_long = (counts > max_phonemes) | (samples > max_samples)
    is_left_out = no_text | is_long
    reasons = f"{no_text.sum():,} have no text that can be phonemized, and {(is_long & ~no_text).sum():,} are too long"
    if is_left_out.all():
        raise ValueError(f"No clip is left to train on: {reasons}.")
    if is_left_out.any():
        print(f"Leaving out some of the {len(rows):,} clips: {reasons}.")
    if "input_ids" in rows.column_names:  # Flat ids have the phonemes' name.
        rows = rows.remove_columns("input_ids")
    return datasets.concatenate_datasets([rows, texts], axis=1).select(np.flatnonzero(~is_left_out))


def at_speeds(rows: datasets.Dataset, speeds: list[float], codec: LaceCodecModel) -> datasets.Dataset:
    """Each row once for each speed, with new tokens of its `audio` and a column `speed`.

    Each copy gets other codes, so a model cannot memorize a few clips.
    """
    coder = ClipCoder(codec, codec.config.options(), align=True, batch_size=1)
    rate = codec.config.sampling_rate
    sources = rows["audio"]
    copies = []
    for source in tqdm(sources, "Tokenizing at other speeds", unit="clip", delay=2, leave=False):
        for speed in speeds:
            columns = coder.columns([_read_at_speed(source, rate, speed)])[0]
            copies.append({**columns, "speed": speed})
    tokens = datasets.Dataset.from_list(copies)
    others = rows.select_columns([name for name in rows.column_names if name not in tokens.column_names])
    return datasets.concatenate_datasets([others.select(np.arange(len(rows)).repeat(len(speeds))), tokens], axis=1)


class Utterances:
    """Groups utterances of similar length. Batch number n is a function of the seed and n alone.

    Args:
        audio_rate: If given, a batch also has the `audio` of its rows, at this sampling rate.
    """

    def __init__(
        self,
        rows: datasets.Dataset,
        recipe: UtteranceRecipe,
        reference_frames: int,
        seed: int,
        align: ForcedAligner | None = None,
        audio_rate: int | None = None,
    ) -> None:
        self.rows = rows.with_format("numpy")
        self.recipe = recipe
        self.reference_frames = reference_frames
        self.clips = rows.remove_columns(["audio_codes", "durations"])
        self.seed = seed
        self.align = align
        self.audio_rate = audio_rate
        self.by_speaker = by_speaker(rows["speaker_id"])
        lengths = np.asarray(rows["num_segments"]) + np.asarray(rows["num_phonemes"]) + reference_frames
        self.groups = _group_by_length(lengths, recipe.batch_positions)

    def batches(self, first: int, rank: int, world_size: int) -> Iterator[dict[str, Any]]:
        """One process's part of the batches, without end. Each epoch has every group once."""
        source: Any = self
        numbers = itertools.count(first * world_size + rank, world_size)
        return iter(DataLoader(source, batch_size=None, sampler=numbers, num_workers=self.recipe.workers))

    def __getitem__(self, number: int) -> dict[str, torch.Tensor]:
        epoch, position = divmod(number, len(self.groups))
        group = self.groups[np.random.default_rng([self.seed, epoch]).permutation(len(self.groups))[position]]
        rng = np.random.default_rng([self.seed, epoch, 1 + position])
        items = []
        for index in group:
            row = self.rows[index]
            items.append(item_of(row, self._reference(index, row, rng), self.reference_frames, rng, self.align))
        batch = stack_items(items)
        if self.audio_rate:
            batch["audio"] = stack_padded([self._audio(index, self.audio_rate) for index in group])
        return batch

    def _audio(self, index: int, sampling_rate: int) -> torch.Tensor:
        row = self.clips[index]
        samples = _read_at_speed(row["audio"], sampling_rate, row.get("speed", 1))
        if len(samples) != row["num_samples"]:
            raise ValueError(f"The clip {row['id']} in data.source is not the one that data.tokens were made of.")
        return torch.from_numpy(samples)

    def _reference(self, index: int, row: Row, rng: np.random.Generator) -> Row | None:
        others = [other for other in self.by_speaker.get(row["speaker_id"], []) if other != index]
        may_drop = self.recipe.default_speaker in (None, row["speaker_id"])
        if not others or (may_drop and rng.random() < self.recipe.reference_dropout):
            return None
        return self.rows[int(rng.choice(others))]


def by_speaker(speakers: Iterable[Any]) -> dict[Any, list[int]]:
    """The numbers of each known speaker's rows."""
    numbers = defaultdict(list)
    for index, speaker in enumerate(speakers):
        if speaker:
            numbers[speaker].append(index)
    return numbers


def item_of(
    row: Row, reference: Row | None, reference_frames: int, rng: np.random.Generator, align: ForcedAligner | None
) -> dict[str, np.ndarray]:
    """The inputs for a row with phonemes as `input_ids`, in the voice of a random stretch of another row."""
    item = {name: row[name] for name in ("input_ids", "audio_codes", "durations")}
    item["attention_mask"] = np.ones_like(row["input_ids"])
    kept = slice(0) if reference is None else _stretch(reference["durations"][0], reference_frames, rng)
    voice = reference or row
    item["reference_codes"] = voice["audio_codes"][:, kept]
    item["reference_durations"] = voice["durations"][:, kept]
    if align:
        item["phoneme_moves"] = align(row)
    return item


def stack_items(items: Sequence[dict[str, np.ndarray]]) -> dict[str, torch.Tensor]:
    """A batch, padded with zeros."""
    return {name: stack_padded([torch.tensor(item[name]).long() for item in items]) for name in items[0]}


def _group_by_length(lengths: np.ndarray, most_positions: int) -> list[list[int]]:
    """The numbers of the rows, shortest first, in groups that fit so many positions once they are padded."""
    groups: list[list[int]] = [[]]
    for index in lengths.argsort(kind="stable").tolist():
        if groups[-1] and (len(groups[-1]) + 1) * lengths[index] > most_positions:
            groups.append([])
        groups[-1].append(index)
    return groups


def _stretch(durations: np.ndarray, frames: int, rng: np.random.Generator) -> np.ndarray:
    """Which of the `(segments,)` lie within so many frames from a random start."""
    stops = durations.cumsum()
    starts = stops - durations
    start = rng.choice(starts[starts <= max(stops[-1] - frames, 0)])
    return (starts >= start) & (stops <= start + frames)


def _read_at_speed(source: AudioSource, sampling_rate: int, speed: float) -> Samples:
    """`(samples,)` that play `speed` times as fast, and as high, at `sampling_rate`."""
    return read_mono(source, round(sampling_rate / speed))
