"""Clips to a padded batch, and back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import soxr
import torch
from numpy.typing import ArrayLike, NDArray
from torch.nn import functional as F
from transformers import BatchFeature, SequenceFeatureExtractor, TensorType

from ..audio.samples import Samples, check_peak
from ..hub.auto import InstalledCode, auto_map
from ..quantization.segments import stack_padded


def split_clips(input_values: torch.Tensor, padding_mask: torch.Tensor | None) -> list[torch.Tensor]:
    """The `(samples,)` clips of a `(batch, 1, samples)` batch, without their padding."""
    if not isinstance(input_values, torch.Tensor) or not input_values.is_floating_point():
        raise ValueError('input_values must be a float tensor. Call the feature extractor with return_tensors="pt".')
    if input_values.ndim != 3 or input_values.shape[1] != 1:
        raise ValueError(
            f"input_values must have shape (batch, 1, samples), not {tuple(input_values.shape)}. "
            "The codec is mono: make each channel an item of the batch."
        )
    if input_values.numel() == 0:
        raise ValueError("The audio is empty.")
    lengths = lengths_from_mask(padding_mask, len(input_values), input_values.shape[-1])
    clips = [item[0, :length] for item, length in zip(input_values, lengths, strict=True)]
    for index, peak in enumerate(torch.stack([clip.detach().abs().max() for clip in clips]).tolist()):
        if not math.isfinite(peak):
            raise ValueError(f"Item {index} holds NaN or infinite samples.")
        check_peak(peak, f"Item {index}")
    return clips


def resampled_clips(audio: Any, rate: int | None, wanted_rate: int, padding: bool | str = True) -> list[Samples]:
    """What a feature extractor takes as audio at `rate`, as `(samples,)` clips at `wanted_rate`."""
    batch = LaceFeatureExtractor(rate or wanted_rate)(audio, sampling_rate=rate, padding=padding)
    clips = zip(batch["input_values"], batch["padding_mask"].sum(-1), strict=True)
    return [soxr.resample(clip[0, :length], rate, wanted_rate) for clip, length in clips]


def pad_to_frames(clips: Sequence[torch.Tensor], hop_length: int) -> torch.Tensor:
    """`(samples,)` clips to `(batch, frames * hop_length)` float32, with zeros after each."""
    audio = stack_padded(clips).float()
    return F.pad(audio, (0, -audio.shape[-1] % hop_length))


def lengths_from_mask(padding_mask: torch.Tensor | None, batch_size: int, length: int) -> list[int]:
    """The length of each item under a `(batch, length)` mask of ones, then zeros. No mask means no padding."""
    if padding_mask is None:
        return [length] * batch_size
    if not isinstance(padding_mask, torch.Tensor):
        raise ValueError("The padding_mask must be a tensor. Give options by name, as in num_quantizers=8.")
    if padding_mask.shape not in ((batch_size, length), (batch_size, 1, length)):
        raise ValueError(f"padding_mask must have shape {(batch_size, length)}, not {tuple(padding_mask.shape)}.")
    mask = padding_mask.reshape(batch_size, length).bool()
    if (mask[:, 1:] > mask[:, :-1]).any():
        raise ValueError("padding_mask must be ones followed by zeros: pad on the right only.")
    lengths: list[int] = mask.count_nonzero(-1).tolist()
    if 0 in lengths:
        raise ValueError(f"Item {lengths.index(0)} is empty: its padding_mask is all zeros.")
    return lengths


_MOST_CHANNELS = 64


class LaceFeatureExtractor(InstalledCode, SequenceFeatureExtractor):
    """Checks mono clips and pads them into a batch for `LaceCodecModel`.

    Args:
        sampling_rate: The model's samples per second.
    """

    model_input_names = ["input_values", "padding_mask"]  # noqa: RUF012 (transformers' convention)

    def __init__(self, sampling_rate: int = 24_000, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "feature_size": 1, "sampling_rate": sampling_rate, "padding_value": 0.0})

    def __call__(
        self,
        raw_audio: ArrayLike | torch.Tensor | Sequence[ArrayLike | torch.Tensor],
        sampling_rate: int | None = None,
        return_tensors: str | TensorType | None = None,
        padding: bool | str | None = True,
        truncation: bool | None = False,
        max_length: int | None = None,
    ) -> BatchFeature:
        """Make a batch.

        Args:
            raw_audio: One clip or a list of clips. A clip is `(samples,)` floats, with full scale at 1.
            sampling_rate: The clips' samples per second. It must be given, and be the model's.
            return_tensors: `"pt"` for torch tensors. The default is NumPy arrays.
            padding: `True` or `"longest"` pads to the longest clip, and `"max_length"` at least to `max_length`.
            truncation: Whether to cut clips to `max_length`.
            max_length: In samples.

        Returns:
            `input_values`, float32 `(batch, 1, samples)`, and `padding_mask`, `(batch, samples)` with 0 for padding.
        """
        if sampling_rate is None:
            raise ValueError(
                f"Pass the audio's sampling_rate. This model takes {self.sampling_rate} Hz, so if that is the audio's, "
                f'write extractor(raw_audio=audio, sampling_rate={self.sampling_rate}, return_tensors="pt").'
            )
        if sampling_rate != self.sampling_rate:
            raise ValueError(
                f"The audio's sampling rate is {sampling_rate} Hz but this model takes {self.sampling_rate} Hz. "
                f"Resample it first, for example with soxr.resample(audio, {sampling_rate}, {self.sampling_rate})."
            )
        _check_lengths(padding, truncation, max_length)

        clips = [_mono_clip(clip, index) for index, clip in enumerate(_as_batch(raw_audio))]
        clips = [clip[:max_length] for clip in clips] if truncation else clips
        if padding in (False, "do_not_pad") and len(set(map(len, clips))) > 1:
            raise ValueError("Clips of different lengths make no batch without padding. Write padding=True.")
        width = max(*map(len, clips), max_length or 0 if padding == "max_length" else 0)
        input_values = np.zeros((len(clips), 1, width), dtype=np.float32)
        padding_mask = np.zeros_like(input_values[:, 0], dtype=np.int32)
        for index, clip in enumerate(clips):
            input_values[index, 0, : len(clip)] = clip
            padding_mask[index, : len(clip)] = 1
        return BatchFeature({"input_values": input_values, "padding_mask": padding_mask}, tensor_type=return_tensors)

    def pad(  # type: ignore[override]
        self,
        processed_features: Sequence[Mapping[str, Any]] | Mapping[str, Any],
        padding: bool | str | None = True,
        max_length: int | None = None,
        truncation: bool = False,
        pad_to_multiple_of: int | None = None,
        return_tensors: str | TensorType | None = None,
    ) -> BatchFeature:
        """Make a batch of a data set's rows, or of its columns. `Trainer` collates with this.

        A row has `input_values` at the model's sampling rate. They are bare `(samples,)`, or what a call gave for that
        clip, with its `padding_mask`. The other arguments are as in a call.
        """
        rows = processed_features
        if isinstance(rows, Mapping):
            rows = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
        batch = self(list(map(_clip_of, rows)), self.sampling_rate, None, padding, truncation, max_length)
        extra = -batch["padding_mask"].shape[1] % (pad_to_multiple_of or 1)
        padded = {name: np.pad(each, [(0, 0)] * (each.ndim - 1) + [(0, extra)]) for name, each in batch.items()}
        return BatchFeature(padded, tensor_type=return_tensors)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are saved, with the `auto_map` that `AutoFeatureExtractor` looks for."""
        return {**super().to_dict(), "auto_map": auto_map({"AutoFeatureExtractor": type(self).__name__})}


def _check_lengths(padding: bool | str | None, truncation: bool | None, max_length: int | None) -> None:
    if padding not in (True, False, None, "longest", "max_length", "do_not_pad"):
        raise ValueError(f'padding must be True, False, "longest" or "max_length", not {padding!r}.')
    if not truncation and padding != "max_length":
        if max_length is not None:
            raise ValueError('max_length does nothing alone. Add truncation=True, or padding="max_length".')
    elif not isinstance(max_length, int | np.integer) or max_length < 1:
        raise ValueError(f"Give a max_length of 1 or more samples, as in max_length=24_000, not {max_length!r}.")


def _clip_of(row: Mapping[str, Any]) -> torch.Tensor:
    if "input_values" not in row:
        raise ValueError(
            "Each row needs input_values: the clip's samples at the model's sampling rate. "
            'Write rows.map(lambda row: extractor(row["audio"]["array"], row["audio"]["sampling_rate"])).'
        )
    samples = torch.atleast_1d(torch.as_tensor(row["input_values"]).squeeze())
    if (mask := row.get("padding_mask")) is None:
        return samples
    return samples[..., : lengths_from_mask(torch.as_tensor(mask).reshape(1, -1), 1, samples.shape[-1])[0]]


def _as_batch(raw_audio: Any) -> Sequence[Any]:
    if isinstance(raw_audio, list | tuple):
        return [raw_audio] if _is_one_clip(raw_audio) else raw_audio
    return list(raw_audio) if np.ndim(raw_audio) == 3 and len(raw_audio) else [raw_audio]


def _is_one_clip(items: Sequence[Any]) -> bool:
    """Whether the items are samples, each a number or a row with one for each channel, and not clips."""
    if not items or not (shape := np.shape(items[0])):
        return True
    return (
        len(shape) == 1 and shape[0] < len(items) and shape[0] <= _MOST_CHANNELS and len(set(map(np.shape, items))) == 1
    )


def _mono_clip(clip: Any, index: int) -> NDArray[np.floating]:
    if isinstance(clip, torch.Tensor):
        clip = (clip.float() if clip.is_floating_point() else clip).numpy(force=True)
    samples = np.asarray(clip)
    if samples.size == 0:
        raise ValueError(f"Clip {index} is empty.")
    if not np.issubdtype(samples.dtype, np.floating):
        raise ValueError(
            f"Clip {index} holds {samples.dtype} values, but audio must be floats with full scale at 1. "
            "Read files with soundfile.read, and divide 16-bit samples by 32768."
        )
    if samples.ndim not in (1, 2) or samples.size != max(samples.shape):
        raise ValueError(
            f"Clip {index} has shape {samples.shape}, but a clip must be mono, (samples,). "
            "Mix the channels down, or pass each channel or clip as an item of a list."
        )
    if not np.isfinite(samples).all():
        raise ValueError(f"Clip {index} holds NaN or infinite samples.")
    check_peak(np.abs(samples).max(), f"Clip {index}")
    return samples.reshape(-1)
