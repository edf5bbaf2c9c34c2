"""What LACE needs from a codec."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ..quantization.quantizer import Quantizer, Stack

StreamingState = dict[Hashable, Any]
"""What each layer of a causal network keeps of one signal's past. An empty one starts a signal."""

_ENCODE_RULE = "encode must give (batch, frames, latent_size)"
_DECODE_RULE = "decode must give (batch, frames * hop_length)"


@dataclass(frozen=True)
class Geometry:
    """The sizes that every backbone has. `hop_length` is in samples per frame."""

    sampling_rate: int
    hop_length: int
    latent_size: int
    num_codebooks: int
    codebook_size: int

    def expect(self, **sizes: int) -> None:
        """Raise unless these sizes, which follow from a backbone's own settings, are the same here."""
        for name, size in sizes.items():
            if getattr(self, name) != size:
                raise ValueError(f"The config has {name}={getattr(self, name)}, but its backbone_config gives {size}.")

    def check_latents(self, latents: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """What a backbone made of `(batch, samples)` audio, unless it has another shape than it should."""
        shape = (len(audio), -(-audio.shape[1] // self.hop_length), self.latent_size)
        return _with_shape(latents, shape, _ENCODE_RULE)

    def check_audio(self, audio: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
        """The same for what it made of `(batch, frames, latent_size)` latents."""
        shape = (len(latents), latents.shape[1] * self.hop_length)
        return _with_shape(audio, shape, _DECODE_RULE)


class Backbone(nn.Module, ABC):
    """An encoder, codebooks and a decoder.

    A subclass is built as `cls(geometry, **backbone_config)` and sets `codebooks` to a list of `Codebook` layers. It
    sees whole frames only, and no padding outside training.
    """

    codebooks: nn.ModuleList
    loss_weights: Mapping[str, float] = {"reconstruction_loss": 1.0, "commitment_loss": 0.25, "codebook_loss": 1.0}
    """The terms of the model's `loss`, by their names in its output."""
    is_plain_torch: ClassVar[bool] = True
    """Whether `__init__` gives the weights their first values. If not, transformers and `init_module` do."""
    has_gradients: ClassVar[bool] = True
    """Whether they pass through `decode`."""
    has_texture: ClassVar[bool] = False
    """Whether it overrides `decode_textured`, so that the config may set `texture`."""
    depends_on_level: ClassVar[bool] = False
    """Whether quiet audio sounds worse, so that `normalize` applies. It needs a backbone that takes no context."""
    has_state: ClassVar[bool] = False
    """Whether a window depends on a `StreamingState`."""
    stacks_state: ClassVar[bool] = False
    """Whether that holds only tensors of fixed shapes, with a row for each item, in which zeros start a signal. Streams
    can then share a pass."""
    memory_frames: int = 0
    """How many frames back the decoder's streaming state reaches."""

    @property
    def quantizer(self) -> Quantizer:
        """The codebooks as one stack. A backbone with several stacks, or with projections, overrides this."""
        return Quantizer([Stack(list(self.codebooks))])  # type: ignore[arg-type]

    @abstractmethod
    def encode(self, audio: torch.Tensor) -> torch.Tensor:
        """`(batch, frames * hop_length)` samples to `(batch, frames, latent_size)`."""

    @abstractmethod
    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        """`(batch, frames, latent_size)` to `(batch, frames * hop_length)` samples, deterministically."""

    def decode_textured(self, latents: torch.Tensor, texture: float, first_frame: int) -> torch.Tensor:
        """`decode` with the config's `texture`, for latents that start at frame `first_frame` of their audio."""
        return self.decode(latents)

    def context_frames(self, configured: int) -> int:
        """The frames on each side of a window that the networks must see too, given the config's."""
        return configured

    def encode_window(self, audio: torch.Tensor, hop_length: int, state: StreamingState) -> torch.Tensor:
        """`encode` for the next window of a stream, with its context. The last may end within a frame."""
        return self.encode(F.pad(audio.float(), (0, -audio.shape[-1] % hop_length)))

    def decode_window(
        self, latents: torch.Tensor, state: StreamingState, texture: float, first_frame: int
    ) -> torch.Tensor:
        """`decode_textured` for the next window of a stream, with its context."""
        return self.decode_textured(latents, texture, first_frame)

    def encode_batch(self, clips: Sequence[torch.Tensor], hop_length: int) -> list[torch.Tensor]:
        """The `(frames, latent_size)` that each `(samples,)` clip gives alone.

        Padding would change them, so the clips take turns. A backbone that can keep padding out overrides this.
        """
        return [self.encode_window(clip[None], hop_length, {})[0] for clip in clips]

    def decode_batch(self, items: Sequence[torch.Tensor], texture: float) -> list[torch.Tensor]:
        """The same for decoding: `(frames * hop_length,)` samples for each `(frames, latent_size)` item."""
        return [self.decode_textured(latents[None], texture, 0)[0] for latents in items]

    def decoder_features(self, latents: torch.Tensor) -> torch.Tensor:
        """For training: what a decoder makes of `(batch, frames, latent_size)` before it settles on a phase."""
        raise ValueError("teacher_loss needs a backbone with decoder features, which only Mimi has.")

    def decoder_module(self) -> nn.Module:
        """The module that holds the weights of `decode`."""
        return self.get_submodule("decoder")

    def distortion(self, decoded: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """The reconstruction loss between two `(batch, samples)` signals."""
        return F.l1_loss(decoded, audio)

    def reconstruct(self, latents: torch.Tensor, audio: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For training: the decoded samples and their reconstruction loss against `audio`, both with gradients."""
        decoded = _with_shape(self.decode(latents), audio.shape, _DECODE_RULE)
        return decoded, self.distortion(decoded, audio)

    def init_module(self, module: nn.Module) -> None:
        """Initialise one of this backbone's leaf modules, where transformers' default does not suit it."""

    def use_attention(self, implementation: str) -> None:
        """Compute any attention by `"sdpa"` or `"eager"` from now on."""


class CausalBackbone(Backbone):
    """A backbone that never looks ahead. It carries its state in place of context, so its windows have no seams.

    A subclass sets `memory_frames`.
    """

    has_state = True

    @abstractmethod
    def encode_next(self, audio: torch.Tensor, state: StreamingState) -> torch.Tensor:
        """`encode` for the next piece of a signal. The last piece may end within a frame."""

    @abstractmethod
    def decode_next(self, latents: torch.Tensor, state: StreamingState) -> torch.Tensor:
        """`decode` for the next piece of a signal."""

    def encode(self, audio: torch.Tensor) -> torch.Tensor:
        return self.encode_next(audio, {})

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return self.decode_next(latents, {})

    def context_frames(self, configured: int) -> int:
        return 0

    def encode_window(self, audio: torch.Tensor, hop_length: int, state: StreamingState) -> torch.Tensor:
        return self.encode_next(audio, state)

    def decode_window(
        self, latents: torch.Tensor, state: StreamingState, texture: float, first_frame: int
    ) -> torch.Tensor:
        return self.decode_next(latents, state)

    def decode_batch(self, items: Sequence[torch.Tensor], texture: float) -> list[torch.Tensor]:
        padded = pad_sequence(list(items), batch_first=True)
        audio = self.decode(padded)
        hop_length = audio.shape[1] // padded.shape[1]
        return [row[: len(item) * hop_length] for row, item in zip(audio, items, strict=True)]


def _with_shape(values: torch.Tensor, shape: tuple[int, ...], rule: str) -> torch.Tensor:
    if values.shape != shape:
        raise ValueError(f"The backbone's {rule}, which is {tuple(shape)} here, and not {tuple(values.shape)}.")
    return values
