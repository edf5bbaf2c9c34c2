"""Coding clips in batches of similar length, and the rows of a token set that come of it."""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from tqdm.auto import tqdm

from ..audio.samples import Samples
from ..codec.flat_ids import flatten_tokens
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.pauses import cut_at_pauses
from ..codec.tokens import LaceTokens, union_align
from ..quantization.options import Options
from ..quantization.segments import stack_padded
from .calls import script_of, turns_within
from .rows import Row
from .unreadable import SkippedClip, if_usable, skipped_for

Item = TypeVar("Item")
Result = TypeVar("Result")

READERS = 4


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """`map`, with the next `workers` results in the making. With no workers, nothing happens ahead."""
    if not workers:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as threads:
        submitted = (threads.submit(function, item) for item in items)
        pending = deque(itertools.islice(submitted, workers))
        while pending:
            result = pending.popleft().result()
            pending.extend(itertools.islice(submitted, 1))
            yield result


BATCH_SECONDS = 160
"""Unless a number of clips is given, a batch holds this much audio with its padding."""
# Clips are read until they have this many samples, and then sorted by length. It is 23 minutes at 24 kHz, or 134 MB.
_POOL_SAMPLES = 2**25

_Piece = tuple[int, Row, Samples | SkippedClip]


def default_batch_size(codec: LaceCodecModel) -> int | None:
    """1 on a CPU, where batches gain little. Elsewhere None, which fills each batch with `BATCH_SECONDS`."""
    return 1 if codec.device.type == "cpu" else None


def batches_by_length(seconds: Sequence[float], batch_size: int | None) -> list[list[int]]:
    """The numbers of clips of these lengths in batches, shortest first. Within one, lengths at most double."""
    batches: list[list[int]] = []

    def fits(batch: list[int], length: float) -> bool:
        has_room = len(batch) < batch_size if batch_size else (len(batch) + 1) * length <= BATCH_SECONDS
        return has_room and length <= 2 * seconds[batch[0]]

    for index in sorted(range(len(seconds)), key=seconds.__getitem__):
        if not batches or not fits(batches[-1], seconds[index]):
            batches.append([])
        batches[-1].append(index)
    return batches


def run_batch(work: Callable[[list[Samples]], list[Result]], clips: list[Samples]) -> list[Result | str]:
    """`work(clips)`, in halves if it refuses them or the device is too small. A refused clip gets the message."""
    try:
        return [*work(clips)]
    except (ValueError, torch.OutOfMemoryError) as error:
        if len(clips) == 1 and isinstance(error, ValueError):
            return [str(error)]
        if len(clips) == 1:
            raise
    # Out here, the error no longer holds the failed pass's tensors.
    return run_batch(work, clips[: len(clips) // 2]) + run_batch(work, clips[len(clips) // 2 :])


def encode_batch(
    codec: LaceCodecModel, clips: list[Samples], options: Options, chunk_seconds: float | None = None
) -> LaceTokens:
    """The tokens of clips at the codec's sampling rate, coded together. Each channel of a clip is an item."""
    rows = [torch.from_numpy(row) for clip in clips for row in np.atleast_2d(clip)]
    audio = stack_padded(rows)[:, None]
    mask = stack_padded([torch.ones(len(row), dtype=torch.bool) for row in rows])
    return codec.encode(audio, mask, batched=len(clips) > 1, chunk_seconds=chunk_seconds, options=options)


@dataclass(frozen=True)
class ClipCoder:
    """Turns speech into the rows of a token set. The batches are a function of the clips and `batch_size` alone."""

    codec: LaceCodecModel
    options: Options
    align: bool
    batch_size: int | None
    flat: bool = False
    max_seconds: float | None = None
    chunk_seconds: float | None = None
    channels: int = 1

    def rows(self, clips: Sequence[Row], progress: tqdm) -> tuple[list[Row], list[tuple[str, str]]]:
        """The rows for these clips of `load_speech`, in order, and the id and fault of each clip that has none."""
        pieces: list[tuple[int, Row]] = []
        faults: dict[int, str] = {}
        rate = self.codec.config.sampling_rate
        for pool in self._pools(clips):
            pieces += [(index, row) for index, row, _ in pool]
            readable = [(index, row, audio) for index, row, audio in pool if not isinstance(audio, SkippedClip)]
            for batch in batches_by_length([audio.shape[-1] / rate for *_, audio in readable], self.batch_size):
                indices, labels, audio = zip(*(readable[number] for number in batch), strict=True)
                for index, row, coded in zip(indices, labels, run_batch(self.columns, list(audio)), strict=True):
                    if isinstance(coded, str):
                        faults[index] = coded
                    else:
                        row.update(coded)
                progress.update(len(batch))
            for index, _, skipped in pool:
                if isinstance(skipped, SkippedClip):
                    # A token set gets published, so it keeps the file's name but not its place on this machine.
                    folder = Path(clips[index]["audio"]["path"] or "").parent
                    faults[index] = skipped.detail.replace(f"{folder}{os.sep}", "")
                    progress.update()
        rows = [row for index, row in pieces if index not in faults]
        return rows, [(clips[index]["id"], faults[index]) for index in sorted(faults)]

    def columns(self, clips: list[Samples]) -> list[Row]:
        """The token columns of clips at the codec's sampling rate, coded as one batch."""
        tokens = encode_batch(self.codec, clips, self.options, self.chunk_seconds)
        tokens = (union_align(tokens) if self.align else tokens).to("cpu")
        ids = flatten_tokens(tokens, self.codec.config.codebook_size, self.channels) if self.flat else None
        # The channels of a clip are stored as the layers of one item.
        codes = tokens.audio_codes.int().unflatten(0, (len(clips), -1)).flatten(1, 2).numpy()
        durations = tokens.durations.byte().reshape(codes.shape).numpy()
        frames = durations[:, 0].sum(-1).tolist()
        scales = torch.ones(len(tokens.durations), max(frames)) if tokens.audio_scales is None else tokens.audio_scales
        rows = []
        for index, width in enumerate((durations > 0).sum(-1).max(-1).tolist()):
            row = {
                "audio_codes": list(codes[index, :, :width]),
                "durations": list(durations[index, :, :width]),
                "num_segments": width,
                "num_samples": clips[index].shape[-1],
            }
            if self.options.normalize:
                own = list(scales.split(self.channels)[index][:, : frames[index]].numpy())
                row["audio_scales"] = own if self.channels > 1 else own[0]
            if ids:
                row["input_ids"] = ids[index].int().numpy()
            rows.append(row)
        return rows

    def _pools(self, clips: Sequence[Row]) -> Iterator[list[_Piece]]:
        """Each piece with the number of its clip, in the lots that are sorted. The next lot is read meanwhile."""
        is_batched = self.batch_size != 1

        def begun(clip: Row) -> Iterable[tuple[Row, Samples | SkippedClip]]:
            rest = self._pieces(clip)
            return itertools.chain(list(itertools.islice(rest, 1)), rest)

        def pools() -> Iterator[list[_Piece]]:
            pool = list[_Piece]()
            size = 0
            for index, own in enumerate(map_ahead(begun, clips, READERS * is_batched)):
                for labels, audio in own:
                    pool.append((index, labels, audio))
                    if isinstance(audio, SkippedClip):
                        break
                    if (size := size + audio.size) >= _POOL_SAMPLES * is_batched:
                        yield pool
                        pool = []
                        size = 0
            yield pool

        return itertools.takewhile(
            bool, map_ahead(lambda each: next(each, []), itertools.repeat(pools()), int(is_batched))
        )

    def _pieces(self, clip: Row) -> Iterator[tuple[Row, Samples | SkippedClip]]:
        """The labels and the audio of each of a clip's rows. A clip with a text has one, as a text cannot be cut."""
        labels = {"id": clip["id"], "speaker_id": clip["speaker_id"], "text": clip["text_normalized"]}
        turns = clip.get("turns", [])
        spans = [(turn["start"], turn["end"]) for turn in turns]
        rate = self.codec.config.sampling_rate
        longest = math.inf if labels["text"] else self.max_seconds or math.inf
        offset = clip["audio"].get("start") or 0
        try:
            for number, piece in enumerate(cut_at_pauses(clip["audio"], rate, longest, self.channels, spans)):
                name = clip["id"] if piece.is_whole else f"{clip['id']}_{number:04}"
                origin = {"id": name, "source_id": clip["id"], "start": offset + piece.start, "end": offset + piece.end}
                own = turns_within(turns, piece.start, piece.end)
                said = {"turns": own, "text": script_of(own) or labels["text"]} if self.channels > 1 else {}
                yield labels | origin | said, if_usable(clip, piece.samples)
            if late := [start for start, _ in spans if start >= piece.end]:
                raise ValueError(f"It ends at {piece.end:.2f} s, before its turn at {late[0]:g} s.")
        except (ValueError, OSError) as error:
            yield labels, skipped_for(clip, error)
