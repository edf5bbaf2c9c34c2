"""The codec model."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from transformers import PreTrainedModel, initialization
from transformers.utils import ModelOutput

from ..backbones import BACKBONES
from ..conversion import convert
from ..hub.auto_map import InstalledCode
from ..hub.bundled import BUNDLED_CODECS
from ..hub.origin import origin_of
from ..hub.source import Source
from ..quantization.bitrate import count_bits
from ..quantization.codebooks import Codebook, EuclideanCodebook
from ..quantization.options import MAX_FRAMES, Options, Overrides
from ..quantization.padding import lengths_from_mask
from ..quantization.residual import Draw, Quantized, quantize_layers
from ..segmentation.durations import expand, stack_padded
from .configuration_lace_codec import LaceCodecConfig
from .fingerprint import digest, digests_in_every_dtype
from .tokens import LaceTokens, check_tokens, concatenate
from .windows import Window, cut_windows, join_windows

_QUANTIZER_LOSSES = ("commitment_loss", "codebook_loss", "quantization_error")


@dataclass
class LaceDecoderOutput(ModelOutput):
    """The output of `LaceCodecModel.decode`.

    Attributes:
        audio_values: `(batch, 1, samples)` float32. Each item has exactly its own length, then zeros.
        audio_lengths: `(batch,)` int64, in samples.
    """

    audio_values: torch.Tensor
    audio_lengths: torch.Tensor = None  # type: ignore[assignment]


@dataclass
class LaceCodecOutput(ModelOutput):
    """The output of `LaceCodecModel.forward`. The losses are scalars.

    Attributes:
        loss: The backbone's weighted sum of the four terms below. It has no adversarial part.
        audio_values, audio_lengths: As in `LaceDecoderOutput`.
        audio_codes, durations: As in `LaceTokens`.
        reconstruction_loss: The backbone's distance between `audio_values` and the input.
        commitment_loss, codebook_loss: Mean squared distances between segment means and their codewords, summed over
            layers. The first moves the encoder, and the second moves codebooks that learn by gradient.
        quantization_error: The mean square of the residual after the last layer.
        latents: In training mode, `(batch, frames, latent_size)` from the encoder, not quantized.
    """

    loss: torch.Tensor | None = None
    audio_values: torch.Tensor | None = None
    audio_lengths: torch.Tensor | None = None
    audio_codes: torch.Tensor | None = None
    durations: torch.Tensor | None = None
    reconstruction_loss: torch.Tensor | None = None
    commitment_loss: torch.Tensor | None = None
    codebook_loss: torch.Tensor | None = None
    quantization_error: torch.Tensor | None = None
    latents: torch.Tensor | None = None


class LaceCodecModel(InstalledCode, PreTrainedModel):
    """A neural audio codec in which each quantizer layer merges frames into segments of its own."""

    config: LaceCodecConfig
    main_input_name = "input_values"
    _supports_sdpa = True

    origin = ""
    """Where others can get this model: a bundled name or `owner/name@commit`. Empty for a local one."""

    def __init__(self, config: LaceCodecConfig) -> None:
        config.check()
        super().__init__(config)
        self.backbone = BACKBONES[config.backbone_type](config.geometry, **(config.backbone_config or {}))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, EuclideanCodebook):
            initialization.zeros_(module.embed)
            initialization.zeros_(module.usage)
        self.backbone.init_module(module)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a saved model as transformers does, and note its `origin`."""
        loaded: Any = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        model.origin = origin_of(pretrained_model_name_or_path, **kwargs)
        return loaded

    @classmethod
    def from_backbone(
        cls, source: str | os.PathLike[str] | Source | PreTrainedModel, **config_fields: Any
    ) -> "LaceCodecModel":
        """Put LACE on a published codec. The result is in eval mode, and works without fine-tuning.

        Args:
            source: A Hub id with an optional `@revision`, a folder, or a `DacModel` or `EncodecModel`.
            config_fields: Fields of `LaceCodecConfig`, such as the default options.
        """
        if isinstance(source, str) and source in BUNDLED_CODECS:
            raise ValueError(f"{source} is a LACE codec already.")
        found = Source.named(source) if isinstance(source, str | os.PathLike) else source
        fields, weights = convert(found)
        config = LaceCodecConfig(**fields)
        if "compression_rate" not in fields:
            config.update(config.untuned_options())
        model = cls(config.changed(**config_fields))
        try:
            model.backbone.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"The codec's weights do not fit its config: {str(error)[:600]}") from error
        model.origin = found.origin if isinstance(found, Source) else ""
        model.record_fingerprint()
        return model.eval()

    @property
    def codebooks(self) -> list[Codebook]:
        """The quantizer's layers, in order."""
        return list(self.backbone.codebooks)  # type: ignore[arg-type]

    @torch.no_grad()
    def encode(
        self, input_values: torch.Tensor, padding_mask: torch.Tensor | None = None, **options: Unpack[Overrides]
    ) -> LaceTokens:
        """Turn audio into tokens. Each clip is coded alone, so its tokens do not depend on the batch.

        Args:
            input_values: `(batch, 1, samples)` floats at the config's sampling rate.
            padding_mask: `(batch, samples)`, 1 for real samples and then 0 for padding.
            options: Any of the config's options, for this call. See `Options`.
        """
        chosen, clips = self.config.options(**options), self._clips(input_values, padding_mask)
        return _to_tokens([self._encode_clip(clip, chosen, with_losses=False)[:2] for clip in clips], clips)

    @torch.no_grad()
    def decode(
        self, audio_codes: torch.Tensor, durations: torch.Tensor, audio_lengths: torch.Tensor | None = None
    ) -> LaceDecoderOutput:
        """Turn tokens into audio.

        Args:
            audio_codes: `(batch, layers, segments)` integers. The first layers alone decode too, more coarsely.
            durations: `(batch, layers, segments)` in frames. A duration of 0 is padding.
            audio_lengths: `(batch,)` in samples. Without it, each item is a whole number of frames.
        """
        check_tokens(audio_codes, durations)
        hop, frames = self.config.hop_length, durations[:, 0].sum(-1).cpu()
        lengths = frames * hop if audio_lengths is None else torch.as_tensor(audio_lengths).cpu()
        if lengths.is_floating_point() or not torch.equal(-(-lengths.long() // hop), frames):
            raise ValueError(
                f"audio_lengths {lengths.tolist()} do not fit durations of {frames.tolist()} frames of {hop} samples."
            )
        clips = [
            torch.cat(list(self.decode_windows([expand(codes.long(), steps.long())[None]])), -1)[:, :length]
            for codes, steps, length in zip(audio_codes, durations, lengths.tolist(), strict=True)
        ]
        return LaceDecoderOutput(audio_values=stack_padded(clips), audio_lengths=lengths.to(self.device))

    def forward(
        self,
        input_values: torch.Tensor,
        padding_mask: torch.Tensor | None = None,
        draw: Draw | None = None,
        **options: Unpack[Overrides],
    ) -> LaceCodecOutput:
        """Encode and decode, with losses. The arguments are those of `encode`.

        In eval mode the result is that of `encode` and `decode`, without gradients. In training mode the batch runs
        as one, with gradients; moving-average codebooks learn from it; and `draw` may set rates and depths per item.
        """
        chosen, clips = self.config.options(**options), self._clips(input_values, padding_mask)
        if draw is not None and not self.training:
            raise ValueError("draw is for training mode. Call model.train(), or pass options in its place.")
        outputs = self._train(clips, chosen, draw or Draw()) if self.training else self._evaluate(clips, chosen)
        outputs["loss"] = sum(weight * outputs[name] for name, weight in self.backbone.loss_weights.items())
        return LaceCodecOutput(**outputs)

    def bitrate(self, tokens: LaceTokens, **options: Unpack[Overrides]) -> float:
        """The paper's bitrate of a batch, in bits per second. Pass the options that the tokens were made with."""
        chosen = self.config.options(**options)
        bits = count_bits(tokens.durations, self.config.codebook_size, chosen.max_duration, chosen.layerwise)
        return bits * self.config.frame_rate / int(tokens.durations[:, 0].sum())

    def fingerprint(self) -> str:
        """24 hexadecimal digits that name the codebooks and the decoder. Models that share it decode alike.

        Loading in half precision changes the weights, so a saved config lists their hash in each dtype. Weights that
        have any of those hashes answer with the first.
        """
        current, saved = digest(self.backbone), self.config.fingerprints or []
        return saved[0] if current in saved else current

    def record_fingerprint(self) -> None:
        """Note the weights in the config, so that the fingerprint survives a change of dtype. Saving does this."""
        current, saved = digests_in_every_dtype(self.backbone), self.config.fingerprints or []
        self.config.fingerprints = list(dict.fromkeys(saved + current if current[0] in saved else current))

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save a folder that `AutoModel` and `AutoFeatureExtractor` load."""
        self.record_fingerprint()
        super().save_pretrained(save_directory, *args, **kwargs)

    @torch.no_grad()
    def latent_windows(
        self, input_values: torch.Tensor, padding_mask: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        """What `encode` would quantize: `(frames, latent_size)` for each window of each clip."""
        clips = self._clips(input_values, padding_mask)
        return [latents for clip in clips for (latents,) in self._latent_stream([clip[None]])]

    @torch.no_grad()
    def encode_windows(self, chunks: Iterable[torch.Tensor], options: Options) -> Iterator[list[Quantized]]:
        """Quantize audio that arrives as `(channels, samples)` chunks. Each window yields a result per channel."""
        for channels in self._latent_stream(chunks):
            yield [quantize_layers(latents, np.array([len(latents)]), self.codebooks, options) for latents in channels]

    @torch.no_grad()
    def decode_windows(self, chunks: Iterable[torch.Tensor], lead: int = 0) -> Iterator[torch.Tensor]:
        """Decode codes that arrive as `(channels, layers, frames)` chunks. Each window yields `(channels, samples)`.

        The first `lead` frames, at most the config's `context_frames`, are only context and yield no audio.
        """
        hop = self.config.hop_length
        windows = (
            Window(
                torch.stack([self._decode_frames(codes.to(self.device)) for codes in channels]), start * hop, stop * hop
            )
            for channels, start, stop in self._windows(chunks, 1, lead)
        )
        yield from join_windows(windows, fade=hop)

    def _windows(self, chunks: Iterable[torch.Tensor], per_frame: int, lead: int = 0) -> Iterator[Window]:
        size, context = self.config.window_frames, self.config.context_frames
        for window in cut_windows(chunks, (size or MAX_FRAMES + 1) * per_frame, context * per_frame, lead):
            if window.stop - window.start > MAX_FRAMES * per_frame:
                limit = MAX_FRAMES / self.config.frame_rate
                raise ValueError(f"One pass takes at most {limit:.0f} s of audio. Set the config's window_seconds.")
            yield window

    def _latent_stream(self, chunks: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        hop = self.config.hop_length
        for audio, start, stop in self._windows(chunks, hop):
            frames = slice(start // hop, -(-stop // hop))
            channels = [self.backbone.encode(self._whole_frames([row.to(self.device)]))[0, frames] for row in audio]
            if not all(latents.isfinite().all() for latents in channels):
                raise ValueError(
                    f"The encoder overflowed on audio that peaks at {audio.abs().max():g}; full scale is 1."
                )
            yield channels

    def _decode_frames(self, codes: torch.Tensor) -> torch.Tensor:
        if len(codes) > self.config.num_codebooks:
            raise ValueError(f"The tokens have {len(codes)} layers, but this model has {self.config.num_codebooks}.")
        if codes.min() < 0 or codes.max() >= self.config.codebook_size:
            raise ValueError(f"audio_codes must be from 0 to {self.config.codebook_size - 1}.")
        latents = torch.zeros((), device=self.device)
        for codebook, layer_codes in zip(self.codebooks, codes, strict=False):
            latents = latents + codebook.decode(layer_codes)
        return self.backbone.decode(latents[None])[0].float()

    def _clips(self, input_values: torch.Tensor, padding_mask: torch.Tensor | None) -> list[torch.Tensor]:
        """The `(samples,)` clips of a batch, checked and without their padding."""
        if not isinstance(input_values, torch.Tensor) or not input_values.is_floating_point():
            raise ValueError(
                'input_values must be a float tensor. Call the feature extractor with return_tensors="pt".'
            )
        if input_values.ndim != 3 or input_values.shape[1] != 1:
            raise ValueError(
                f"input_values must have shape (batch, 1, samples), not {tuple(input_values.shape)}. "
                "The codec is mono: make each channel an item of the batch."
            )
        if input_values.numel() == 0:
            raise ValueError("The audio is empty.")
        lengths = lengths_from_mask(padding_mask, len(input_values), input_values.shape[-1])
        clips = [item[0, :length].to(self.device) for item, length in zip(input_values, lengths, strict=True)]
        for index, clip in enumerate(clips):
            if not clip.isfinite().all():
                raise ValueError(f"Item {index} holds NaN or infinite samples.")
        return clips

    def _encode_clip(
        self, clip: torch.Tensor, options: Options, with_losses: bool
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """One clip's codes and durations, and its quantizer losses summed over frames."""
        codes, durations, losses = [], [], torch.zeros((), device=self.device)
        for (latents,) in self._latent_stream([clip[None]]):
            window = quantize_layers(
                latents, np.array([len(latents)]), self.codebooks, options, with_losses=with_losses
            )
            codes += window.codes
            durations += window.durations
            losses = losses + len(window.latents) * torch.stack([getattr(window, name) for name in _QUANTIZER_LOSSES])
        return *concatenate(codes, durations), losses

    @torch.no_grad()
    def _evaluate(self, clips: list[torch.Tensor], options: Options) -> dict[str, Any]:
        items = [self._encode_clip(clip, options, with_losses=True) for clip in clips]
        tokens = _to_tokens([item[:2] for item in items], clips)
        losses = torch.stack([item[2] for item in items]).sum(0) / tokens.durations[:, 0].sum()
        decoded = self.decode(**tokens).audio_values
        distortion = self.backbone.distortion(self._whole_frames(list(decoded[:, 0])), self._whole_frames(clips))
        return {
            **tokens,
            **dict(zip(_QUANTIZER_LOSSES, losses, strict=True)),
            "audio_values": decoded,
            "reconstruction_loss": distortion,
        }

    def _train(self, clips: list[torch.Tensor], options: Options, draw: Draw) -> dict[str, Any]:
        audio = self._whole_frames(clips)
        latents = self.backbone.encode(audio).float()
        frames = np.array([-(-len(clip) // self.config.hop_length) for clip in clips])
        is_real = torch.from_numpy(np.arange(latents.shape[1]) < frames[:, None]).to(self.device)
        result = quantize_layers(
            latents[is_real], frames, self.codebooks, options, draw, self.config.codebook_decay, with_losses=True
        )
        # The padding keeps the encoder's own latents, so the decoder sees the silence that the loss expects there.
        decoded, distortion = self.backbone.reconstruct(latents.index_put((is_real,), result.latents), audio)
        tokens = _to_tokens(list(zip(result.codes, result.durations, strict=True)), clips)
        samples = torch.arange(max(map(len, clips)), device=self.device)
        return {
            **tokens,
            **{name: getattr(result, name) for name in _QUANTIZER_LOSSES},
            "audio_values": (decoded[:, : len(samples)] * (samples < tokens.audio_lengths[:, None]))[:, None],
            "reconstruction_loss": distortion,
            "latents": latents,
        }

    def _whole_frames(self, clips: list[torch.Tensor]) -> torch.Tensor:
        audio = stack_padded(clips).float()
        return F.pad(audio, (0, -audio.shape[-1] % self.config.hop_length))


def _to_tokens(items: list[tuple[torch.Tensor, torch.Tensor]], clips: list[torch.Tensor]) -> LaceTokens:
    codes, durations = (stack_padded(list(rows)) for rows in zip(*items, strict=True))
    return LaceTokens(codes, durations, torch.tensor([len(clip) for clip in clips], device=codes.device))
