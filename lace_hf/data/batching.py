"""Clips to the token columns of a token set, alone or in batches of like length."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..audio import AudioSource, read_mono
from ..codec.flat import flatten_tokens
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import union_align
from ..quantization.options import Overrides
from ..segmentation.durations import stack_padded

# Clips are read until they have this many samples, and then sorted by length. It is 47 minutes at 24 kHz, or 270 MB.
_POOL_SAMPLES = 2**26

Columns = dict[str, Any]
Results = Iterator[tuple[int, Columns | str]]
"""The number of each clip, in any order, with its columns or the reason why it has none."""


@dataclass(frozen=True)
class ClipCoder:
    """Reads clips and codes them. The batches are a function of the clips and `batch_size` alone."""

    codec: LaceCodecModel
    options: Overrides
    align: bool
    batch_size: int
    flat: bool = False

    def code(self, sources: Iterable[AudioSource]) -> Results:
        """Code all that can be read."""
        pool: dict[int, torch.Tensor] = {}
        for index, source in enumerate(sources):
            try:
                pool[index] = torch.from_numpy(read_mono(source, self.codec.config.sampling_rate))
            except (ValueError, OSError) as error:
                yield index, str(error)
            if self.batch_size == 1 or sum(map(len, pool.values())) >= _POOL_SAMPLES:
                yield from self._code_pool(pool)
                pool = {}
        yield from self._code_pool(pool)

    def _code_pool(self, pool: dict[int, torch.Tensor]) -> Results:
        for batch in like_lengths({index: len(clip) for index, clip in pool.items()}, self.batch_size):
            yield from self._code_batch({index: pool[index] for index in batch})

    def _code_batch(self, clips: dict[int, torch.Tensor]) -> Results:
        try:
            yield from zip(clips, self.columns(list(clips.values())), strict=True)
        except ValueError as error:
            # A clip that the codec refuses must not take the others with it.
            for index, clip in clips.items():
                yield from self._code_batch({index: clip}) if len(clips) > 1 else [(index, str(error))]

    def columns(self, clips: list[torch.Tensor]) -> list[Columns]:
        """Code `(samples,)` clips at the codec's sampling rate, as one batch."""
        audio, mask = stack_padded(clips), stack_padded([torch.ones_like(clip, dtype=torch.bool) for clip in clips])
        tokens = self.codec.encode(audio[:, None], mask, batched=len(clips) > 1, **self.options)
        tokens = union_align(tokens) if self.align else tokens
        codes, durations = tokens.audio_codes.int().cpu().numpy(), tokens.durations.byte().cpu().numpy()
        ids = flatten_tokens(tokens, self.codec.config.codebook_size) if self.flat else None
        return [
            {
                **({"input_ids": ids[index].int().cpu().numpy()} if ids else {}),
                "audio_codes": list(codes[index, :, :width]),
                "durations": list(durations[index, :, :width]),
                "num_segments": width,
                "num_samples": len(clips[index]),
            }
            for index, width in enumerate((durations > 0).sum(-1).max(-1).tolist())
        ]


def like_lengths(lengths: dict[int, int], batch_size: int) -> list[list[int]]:
    """The keys in batches, shortest first. No clip is over twice as long as another in its batch."""
    batches: list[list[int]] = []
    for key in sorted(lengths, key=lengths.__getitem__):
        if not batches or len(batches[-1]) == batch_size or lengths[key] > 2 * lengths[batches[-1][0]]:
            batches.append([])
        batches[-1].append(key)
    return batches
