"""How a model takes on the voice of a reference: its level, and attention to it (`attend_to_reference`)."""

import functools
import warnings

import torch
from torch import nn
from torch.nn import functional as F

from ..audio.reader import read_mono
from ..codec.feature_extraction_lace import split_clips
from ..hub.bundled import MINI_VOICES
from .processing_lace_tts import loudest_speech

_KERNEL = 3
_DEPTH = 2
_HEADS = 4


def at_level(values: torch.Tensor, mask: torch.Tensor | None, decibels: float) -> torch.Tensor:
    """`(batch, 1, samples)` clips at this RMS level, or as near as they come without passing full scale."""
    clips = [clip.float() for clip in split_clips(values, mask)]
    divisors = [torch.maximum(clip.std(correction=0) / 10 ** (decibels / 20), clip.abs().max()) for clip in clips]
    return values / torch.stack(divisors).clamp(min=1e-9)[:, None, None]


def warn_of_other_voices(values: torch.Tensor, mask: torch.Tensor | None, sampling_rate: int) -> None:
    """For lace-mini-tts, unless each of the `(batch, 1, samples)` references is one of its own two clips."""
    own = _mini_references(sampling_rate)
    for clip in split_clips(values.cpu().float(), mask):
        if not any(clip.shape == each.shape and torch.allclose(clip, each, atol=1e-3) for each in own):
            warnings.warn(
                "lace-mini-tts has only its two voices, and will speak in one of those. "
                "To take on the voice of this reference, use lace-small-tts.",
                stacklevel=2,
            )
            return


@functools.cache
def _mini_references(sampling_rate: int) -> list[torch.Tensor]:
    clips = (read_mono(path, sampling_rate) for path in MINI_VOICES.values())
    return [torch.from_numpy(loudest_speech(clip, sampling_rate)) for clip in clips]


class ReferenceAttention(nn.Module):
    """Each phoneme state looks up how the speaker sounds in like places of the reference.

    That happens once for each text, so a step of generation costs no more than without it.
    """

    def __init__(self, width: int, dim: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(dim, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(_DEPTH))
        self.convolutions = nn.ModuleList(nn.Linear(_KERNEL * width, width) for _ in range(_DEPTH))
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.value = nn.Linear(width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.prior = nn.Linear(width, dim)

    def encode(self, latents: torch.Tensor, durations: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """`(batch, segments, hidden)`, from the reference's `(batch, segments, dim)` latents and embedded durations."""
        hidden = self.embedding(latents.to(durations.dtype)) + durations
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            padded = F.pad(norm(hidden) * mask[..., None], (0, 0, _KERNEL // 2, _KERNEL // 2))
            hidden = hidden + F.gelu(convolution(padded.unfold(1, _KERNEL, 1).flatten(2)))
        return hidden

    def forward(self, states: torch.Tensor, voice: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The `(batch, states, hidden)` states, with what they find in the `voice` of `encode` where `mask` is 1."""
        # One blank segment is always there, for a state that finds nothing like itself and for a missing reference.
        voice = F.pad(voice, (0, 0, 1, 0))
        is_visible = F.pad(mask, (1, 0), value=1)[:, None, None] > 0
        query, key, value = (
            each.unflatten(-1, (_HEADS, -1)).transpose(1, 2)
            for each in (self.query(states), self.key(voice), self.value(voice))
        )
        states = states + F.scaled_dot_product_attention(query, key, value, is_visible).transpose(1, 2).flatten(2)
        return states + self.mix(states)

    def prior_loss(self, conditioning: torch.Tensor, latents: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
        """The mean squared error of `(batch, segments, dim)` latents, as estimated from their conditioning alone.

        The decoder can read the voice off the true steps before each one, so its own loss teaches little attention.
        """
        errors = (self.prior(conditioning[:, : latents.shape[1]]).float() - latents).square().mean(-1)
        return (errors * is_real).sum() / is_real.sum().clamp(min=1)
