"""LACE tokens, and what can be done with them without a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import ModelOutput

from ..quantization.lace import align
from ..quantization.options import Options
from ..quantization.quantizer import ItemTokens
from ..quantization.segments import expand, stack_padded
from .feature_extraction_lace import lengths_from_mask
from .functional import QuantizerOutput
from .outputs import DECODE_LINE, ExplainsForeignNames


@dataclass
class LaceTokens(ExplainsForeignNames, ModelOutput):
    """The output of `LaceCodecModel.encode`, and the keyword arguments of `decode`.

    Attributes:
        audio_codes: `(batch, layers, segments)` int64.
        durations: `(batch, layers, segments)` int64, in frames. A duration of 0 is padding.
        audio_lengths: `(batch,)` int64, in samples.
        audio_scales: `(batch, frames)` float32, by which `decode` multiplies the audio to undo the gain of `normalize`.
            None where the gain is 1 throughout.
        options: Those that `encode` used. They are no key of the mapping, as `decode` does not need them. Tokens
            that were put together from codes or ids have None.
        is_aligned: Whether `union_align` has split the segments since.
        is_held: For a chunk of a stream under `vbr`, `(layers,)` on the CPU: whether the first segment only repeats the
            layer's last code, so that the chunk decodes alone. Otherwise None.
    """

    audio_codes: torch.Tensor
    durations: torch.Tensor = None  # type: ignore[assignment]
    audio_lengths: torch.Tensor = None  # type: ignore[assignment]
    audio_scales: torch.Tensor | None = None

    # With annotations, these would be fields, and so keys.
    options = cast(Options | None, None)
    is_aligned = False
    is_held = cast(torch.Tensor | None, None)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "LaceTokens":
        """The same tokens on another device."""
        moved = LaceTokens(**{name: each.to(device=device, non_blocking=non_blocking) for name, each in self.items()})
        moved.options = self.options
        moved.is_aligned = self.is_aligned
        moved.is_held = self.is_held
        return moved


Tokens = TypeVar("Tokens", LaceTokens, QuantizerOutput)

_ADVICE_BY_AXES = {
    2: " For one item, write from_codes(audio_codes[None]).",
    4: " For EnCodec's, write from_codes(audio_codes[0]).",
}


def from_codes(
    audio_codes: torch.Tensor,
    lengths: torch.Tensor | Sequence[int] | None = None,
    padding_mask: torch.Tensor | None = None,
) -> LaceTokens:
    """Plain codes, such as the backbone's own model gives, as tokens of one frame each.

    Args:
        audio_codes: `(batch, layers, frames)` integers. Every frame counts, unless one of the next two says otherwise.
        lengths: `(batch,)`: the frames of each item.
        padding_mask: `(batch, frames)`, 1 for real frames and then 0 for padding.
    """
    codes = torch.as_tensor(audio_codes)
    if codes.ndim != 3:
        advice = _ADVICE_BY_AXES.get(codes.ndim, "")
        raise ValueError(f"audio_codes must be (batch, layers, frames), not {tuple(codes.shape)}.{advice}")
    batch, _, frames = codes.shape
    if lengths is not None and padding_mask is not None:
        raise ValueError("Give lengths or a padding_mask, not both.")
    given = lengths_from_mask(padding_mask, batch, frames) if lengths is None else lengths
    counts = torch.as_tensor(given, device=codes.device)
    is_one_each = counts.shape == (batch,) and not counts.is_floating_point()
    if codes.numel() and not (is_one_each and 0 < counts.min() <= counts.max() <= frames):
        raise ValueError(
            f"lengths must be {batch} whole numbers of frames from 1 to {frames}, one for each item. "
            "For tokens, they are tokens.durations[:, 0].sum(-1). A mask goes by its name, padding_mask."
        )
    durations = (torch.arange(frames, device=codes.device) < counts[:, None, None]).expand_as(codes).long()
    check_tokens(codes, durations)
    return LaceTokens(codes.long() * durations, durations)


def expand_codes(tokens: LaceTokens | QuantizerOutput) -> torch.Tensor:
    """`(batch, layers, frames)`: one code per frame, as the backbone would hold them.

    A shorter item ends in zeros, which look like any other code. Its frames are `tokens.durations[:, 0].sum(-1)`.
    """
    check_tokens(tokens.audio_codes, tokens.durations)
    return expand(tokens.audio_codes, tokens.durations)


def union_align(tokens: Tokens) -> Tokens:
    """Put every layer on the union of all layers' boundaries. The result decodes to the same audio."""
    check_tokens(tokens.audio_codes, tokens.durations)
    items = [align(*item) for item in zip(tokens.audio_codes, tokens.durations, strict=True)]
    codes, durations = (stack_padded(rows) for rows in zip(*items, strict=True))
    aligned = replace(tokens, audio_codes=codes, durations=durations)
    if isinstance(tokens, LaceTokens) and isinstance(aligned, LaceTokens):
        aligned.options = tokens.options
        aligned.is_aligned = True
    return aligned


def frame_starts(tokens: ItemTokens, is_held: torch.Tensor | None = None) -> torch.Tensor:
    """`(layers, frames)`: the code of the segment that starts at each frame, or else -1. A held code starts none."""
    codes, durations = tokens
    layers, segments = durations.nonzero().T
    frames = (durations.cumsum(-1) - durations)[layers, segments]
    starts = codes.new_full((len(codes), int(durations[0].sum())), -1)
    starts[layers, frames] = codes[layers, segments]
    if is_held is not None:
        starts[is_held, 0] = -1
    return starts


def from_frame_starts(starts: torch.Tensor) -> ItemTokens:
    """The inverse of `frame_starts`, for one item whose layers all start a segment at its first frame."""
    is_start = starts >= 0
    counts = is_start.sum(-1).tolist()
    # With the layers end to end, each one's last segment stops where the next layer starts.
    positions = is_start.flatten().nonzero()[:, 0]
    durations = positions.diff(append=positions.new_tensor([starts.numel()]))
    return ItemTokens(stack_padded(starts[is_start].split(counts)), stack_padded(durations.split(counts)))


def to_batch(
    items: Sequence[ItemTokens],
    audio_lengths: list[int],
    options: Options,
    scales: Sequence[torch.Tensor | None] = (),
) -> LaceTokens:
    """The tokens of items that have these numbers of samples, and perhaps `(frames,)` scales, padded into one batch."""
    codes, durations = (stack_padded(rows) for rows in zip(*items, strict=True))
    rows = [row for row in scales if row is not None]
    audio_scales = pad_sequence(rows, True, 1.0) if any((row != 1).any() for row in rows) else None
    tokens = LaceTokens(codes, durations, torch.tensor(audio_lengths, device=codes.device), audio_scales)
    tokens.options = options
    return tokens


def check_scales(audio_scales: Any, frames: Sequence[int]) -> list[torch.Tensor]:
    """Each item's `(frames,)` scales, as float32 on the host, unless they do not fit items of these lengths."""
    is_rows = not isinstance(audio_scales, list | tuple) or all(row is not None for row in audio_scales)
    scales = torch.as_tensor(audio_scales if is_rows else [], dtype=torch.float32).cpu()
    fits = scales.ndim == 2 and len(scales) == len(frames) and scales.shape[1] >= max(frames)
    # An item that was taken from a batch may keep its padding.
    if not fits or (scales[:, max(frames) :] != 1).any():
        raise ValueError(
            f"audio_scales must be (batch, frames), here {(len(frames), max(frames))}, not {tuple(scales.shape)}. "
            f"Write {DECODE_LINE}."
        )
    rows = [row[:count] for row, count in zip(scales, frames, strict=True)]
    if not all((row > 0).all() and row.isfinite().all() for row in rows):
        raise ValueError("audio_scales must be positive and finite.")
    return rows


def check_tokens(audio_codes: torch.Tensor, durations: torch.Tensor) -> None:
    """Raise a `ValueError` unless these are the codes and durations of a batch."""
    if not isinstance(audio_codes, torch.Tensor) or not isinstance(durations, torch.Tensor):
        raise ValueError(f"audio_codes and durations are both required, as torch tensors. Write {DECODE_LINE}.")
    if audio_codes.ndim != 3 or audio_codes.shape != durations.shape or audio_codes.numel() == 0:
        raise ValueError(
            "audio_codes and durations must both have shape (batch, layers, segments) and not be empty, "
            f"not {tuple(audio_codes.shape)} and {tuple(durations.shape)}. Write {DECODE_LINE}."
        )
    if audio_codes.is_floating_point() or durations.is_floating_point():
        raise ValueError("audio_codes and durations must be integers.")
    if (durations < 0).any():
        raise ValueError("durations must not be negative.")
    for index, frames in enumerate(durations.sum(-1).tolist()):
        if min(frames) != max(frames) or not frames[0]:
            raise ValueError(
                f"The durations of item {index} must sum to the same positive number of frames in every layer, "
                f"but the sums range from {min(frames)} to {max(frames)}."
            )
