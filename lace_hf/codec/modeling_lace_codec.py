"""The codec model."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel, initialization

from ..backbones import BACKBONES, CausalBackbone, Memory
from ..conversion import convert
from ..format.contents import NO_CODE
from ..hub.auto_map import InstalledCode
from ..hub.bundled import BUNDLED_CODECS
from ..hub.origin import origin_of
from ..hub.saving import share_weights_like_config
from ..hub.source import Source
from ..quantization.averages import update_codebooks
from ..quantization.bandwidth import encode_within
from ..quantization.bitrate import count_bits
from ..quantization.budget import Budget
from ..quantization.codebooks import Codebook, EuclideanCodebook
from ..quantization.losses import LOSS_NAMES, Draw, replay
from ..quantization.options import MAX_FRAMES, OPTION_NAMES, Options, Overrides
from ..quantization.quantizer import ItemTokens, Layer, Quantizer, split_items
from ..segmentation.durations import expand, stack_padded, to_ends
from ..utils.names import check_names
from .clips import pad_to_frames, split_clips
from .configuration_lace_codec import LaceCodecConfig
from .fingerprint import first_fingerprint
from .identity import CodecIdentity
from .outputs import LaceCodecOutput, LaceDecoderOutput
from .tokens import LaceTokens, check_tokens, concatenate, to_batch
from .windows import Window, cut_windows, fade_ends, join_windows, runs


class LaceCodecModel(InstalledCode, CodecIdentity, PreTrainedModel):
    """A neural audio codec in which each quantizer layer merges frames into segments of its own."""

    config: LaceCodecConfig
    main_input_name = "input_values"
    _supports_sdpa = True

    def __init__(self, config: LaceCodecConfig) -> None:
        config.check()
        super().__init__(config)
        self.backbone = BACKBONES[config.backbone_type](config.geometry, **(config.backbone_config or {}))
        self.post_init()
        self.add_model_tags(config.credit_tags())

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
        if model.config.fingerprints:
            model.record_fingerprint()
        model.origin = origin_of(pretrained_model_name_or_path, **kwargs)
        return loaded

    @classmethod
    def from_backbone(
        cls, source: str | os.PathLike[str] | Source | PreTrainedModel, **config_fields: Any
    ) -> "LaceCodecModel":
        """Put LACE on a published codec. The result is in eval mode, and works without fine-tuning.

        Args:
            source: A Hub id with an optional `@revision`, a folder, or a `MimiModel`, `DacModel` or `EncodecModel`.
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
        model.config.token_fingerprints = [*model.fingerprints(), first_fingerprint(model.backbone)]
        return model.eval()

    @property
    def quantizer(self) -> Quantizer:
        """What turns the encoder's latents into tokens, and tokens into the decoder's."""
        return self.backbone.quantizer

    @property
    def codebooks(self) -> list[Codebook]:
        """The quantizer's layers, in order."""
        return self.quantizer.codebooks

    @torch.no_grad()
    def encode(
        self,
        input_values: torch.Tensor,
        padding_mask: torch.Tensor | None = None,
        *,
        batched: bool = False,
        **options: Any,
    ) -> LaceTokens:
        """Turn audio into tokens. Each clip is coded alone, so its tokens do not depend on the batch.

        Args:
            input_values: `(batch, 1, samples)` floats at the config's sampling rate.
            padding_mask: `(batch, samples)`, 1 for real samples and then 0 for padding.
            batched: Code the clips that fit one window together, which is faster on a GPU. A clip's tokens then depend
                on its batch, as the padding reaches its last frames and sums round otherwise.
            options: Any of the config's options, for this call. docs/codec.md lists them.
        """
        chosen, clips = self.config.options(**options), self._clips(input_values, padding_mask)
        items = dict[int, ItemTokens]()
        if batched and (short := self._in_one_window([self._frames(clip) for clip in clips])):
            items.update(zip(short, self._encode_together([clips[index] for index in short], chosen), strict=True))
        for index in set(range(len(clips))) - items.keys():
            items[index] = concatenate([split_items(layers)[0] for _, layers in self._quantized(clips[index], chosen)])
        tokens = to_batch([items[index] for index in range(len(clips))], list(map(len, clips)))
        tokens.options = chosen
        return tokens

    @torch.no_grad()
    def decode(
        self,
        audio_codes: torch.Tensor,
        durations: torch.Tensor,
        audio_lengths: torch.Tensor | None = None,
        *,
        batched: bool = False,
    ) -> LaceDecoderOutput:
        """Turn tokens into audio.

        Args:
            audio_codes: `(batch, layers, segments)` integers. The first layers alone decode too, more coarsely.
            durations: `(batch, layers, segments)` in frames. A duration of 0 is padding.
            audio_lengths: `(batch,)` in samples. Without it, each item is a whole number of frames.
            batched: As for `encode`. An item's audio then depends on its batch.
        """
        check_tokens(audio_codes, durations)
        hop, frames = self.config.hop_length, durations[:, 0].sum(-1).cpu()
        lengths = frames * hop if audio_lengths is None else torch.as_tensor(audio_lengths).cpu()
        if lengths.is_floating_point() or not torch.equal(-(-lengths.long() // hop), frames):
            raise ValueError(
                f"audio_lengths {lengths.tolist()} do not fit durations of {frames.tolist()} frames of {hop} samples."
            )
        if ((audio_codes < 0) & (durations > 0)).any():
            raise ValueError(f"audio_codes must be from 0 to {self.config.codebook_size - 1}.")
        items = [expand(codes.long(), steps.long()) for codes, steps in zip(audio_codes, durations, strict=True)]
        audio = dict[int, torch.Tensor]()
        if batched and (short := self._in_one_window(frames.tolist())):
            audio.update(zip(short, self._decode_together([items[index] for index in short]), strict=True))
        for index in set(range(len(items))) - audio.keys():
            audio[index] = torch.cat(list(self.decode_windows([items[index][None]])), -1)[0]
        clips = [audio[index][None, :length] for index, length in enumerate(lengths.tolist())]
        return LaceDecoderOutput(audio_values=stack_padded(clips), audio_lengths=lengths.to(self.device))

    def forward(
        self,
        input_values: torch.Tensor,
        padding_mask: torch.Tensor | None = None,
        draw: Draw | None = None,
        **options: Any,
    ) -> LaceCodecOutput:
        """Encode and decode, with losses. The arguments are those of `encode`.

        In eval mode the result is that of `encode` and `decode`, without gradients. In training mode the batch runs
        as one, with gradients, and `draw` may set rates and depths per item. Moving-average codebooks learn from the
        batch, unless gradients are turned off.
        """
        chosen, clips = self.config.options(**options), self._clips(input_values, padding_mask)
        if draw is not None and not self.training:
            raise ValueError("draw is for training mode. Call model.train(), or pass options in its place.")
        outputs = self._train(clips, chosen, draw or Draw()) if self.training else self._evaluate(clips, chosen)
        outputs["loss"] = sum(weight * outputs[name] for name, weight in self.backbone.loss_weights.items())
        output = LaceCodecOutput(**outputs)
        output.options = chosen
        return output

    def bitrate(self, tokens: LaceTokens, **options: Any) -> float:
        """The bitrate of a batch in bits per second, by the paper's count.

        Tokens from a `bandwidth` and a price count as a .lace file stores them, since that is what was spent.
        Tokens from `encode` know their options. Of any others, durations that all layers share count once, and each
        takes the bits of the config's `max_duration` or of the longest. `options` overrule both.
        """
        durations, made_with = tokens.durations, getattr(tokens, "options", None)
        check_names(options, OPTION_NAMES, "option")
        frames = durations[:, 0].sum(-1).tolist()
        if options.get("bandwidth") is not None:
            made_with = self.config.options(**options)
        if made_with and made_with.bandwidth is not None and made_with.is_priced:
            bits: float = sum(self._budget(made_with).spent(to_ends(item)) for item in durations)
            return bits * self.config.frame_rate / sum(frames)
        known: Overrides = (
            vars(made_with)
            if made_with
            else {
                "layerwise": bool((durations != durations[:, :1]).any()),
                "max_duration": max(self.config.max_duration, int(durations.max())),
            }
        )
        known = known | {name: value for name, value in options.items() if value is not None}
        bits = count_bits(durations, self.config.codebook_size, known["max_duration"], known["layerwise"])
        return bits * self.config.frame_rate / sum(frames)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save a folder that `AutoModel` and `AutoFeatureExtractor` load."""
        self.record_fingerprint()
        super().save_pretrained(save_directory, *args, **kwargs)
        share_weights_like_config(save_directory)

    @torch.no_grad()
    def latent_windows(
        self, input_values: torch.Tensor, padding_mask: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        """What `encode` would quantize: `(frames, latent_size)` for each window of each clip."""
        clips = self._clips(input_values, padding_mask)
        return [latents for clip in clips for latents in self._clip_latents(clip)]

    def audio_windows(self, chunks: Iterable[torch.Tensor]) -> Iterator[Window]:
        """Recut audio that arrives in chunks, with samples as their last axis, into this model's windows."""
        return self._windows(chunks, self.config.hop_length)

    @torch.no_grad()
    def encode_window(self, window: Window, options: Options, first_frame: int, memory: Memory) -> ItemTokens:
        """The tokens of the window of `(samples,)` audio that starts at `first_frame`. Its signal has one `memory`."""
        latents = self._window_latents(window, memory)
        return split_items(encode_within(self.quantizer, latents, self._budget(options, first_frame)))[0]

    @property
    def lead_frames(self) -> int:
        """The frames before a stretch that `decode_windows` needs, to give it as it is in the whole."""
        return self.backbone.memory_frames if isinstance(self.backbone, CausalBackbone) else self.config.context_frames

    @torch.no_grad()
    def decode_windows(
        self, chunks: Iterable[torch.Tensor], lead: int = 0, first_frame: int = 0
    ) -> Iterator[torch.Tensor]:
        """Decode codes that arrive as `(channels, layers, frames)` chunks. Each window yields `(channels, samples)`.

        The first `lead` frames, at most `lead_frames`, are only context and yield no audio. Texture is
        tied to the position in the audio, so `first_frame` says where the first chunk starts, its lead included.
        Frames of `NO_CODE` are silent.
        """
        hop, is_causal = self.config.hop_length, isinstance(self.backbone, CausalBackbone)
        memories = defaultdict[int, Memory](dict)

        def decoded(position: int) -> Iterator[Window]:
            for values, start, stop in self._windows(chunks, 1, lead):
                # A causal decoder takes each frame once. It has a frame of context only to see where silence begins.
                span = range(start if memories else 0, stop) if is_causal else range(values.shape[-1])
                channels = [
                    self._decode_runs(codes, span, position - start, memories[n]) for n, codes in enumerate(values)
                ]
                yield Window(torch.stack(channels), start * hop, stop * hop)
                position += stop - start

        yield from join_windows(decoded(first_frame + lead), fade=hop)

    def _windows(self, chunks: Iterable[torch.Tensor], per_frame: int, lead: int = 0) -> Iterator[Window]:
        size = self.config.window_frames
        context = 1 if isinstance(self.backbone, CausalBackbone) else self.config.context_frames
        for window in cut_windows(chunks, (size or MAX_FRAMES + 1) * per_frame, context * per_frame, lead):
            if window.stop - window.start > MAX_FRAMES * per_frame:
                limit = MAX_FRAMES / self.config.frame_rate
                raise ValueError(f"One pass takes at most {limit:.0f} s of audio. Set the config's window_seconds.")
            yield window

    def _in_one_window(self, frames: list[int]) -> list[int]:
        """The numbers of the items, of these lengths, that need no more than one window."""
        return [index for index, count in enumerate(frames) if count <= (self.config.window_frames or MAX_FRAMES)]

    def _clips(self, input_values: torch.Tensor, padding_mask: torch.Tensor | None) -> list[torch.Tensor]:
        return [clip.to(self.device) for clip in split_clips(input_values, padding_mask)]

    def _frames(self, clip: torch.Tensor) -> int:
        return -(-len(clip) // self.config.hop_length)

    def _latents(self, clips: list[torch.Tensor]) -> torch.Tensor:
        """`(batch, frames, latent_size)` for `(samples,)` clips, in one pass."""
        audio = pad_to_frames(clips, self.config.hop_length).to(self.device)
        return _finite(self.backbone.encode(audio), audio)

    def _window_latents(self, window: Window, memory: Memory) -> torch.Tensor:
        if isinstance(self.backbone, CausalBackbone):
            audio = window.values[None, window.start : window.stop].to(self.device)
            return _finite(self.backbone.encode_next(audio, memory), audio)[0]
        hop = self.config.hop_length
        return self._latents([window.values])[0, window.start // hop : -(-window.stop // hop)]

    def _clip_latents(self, clip: torch.Tensor) -> Iterator[torch.Tensor]:
        memory: Memory = {}
        return (self._window_latents(window, memory) for window in self.audio_windows([clip]))

    def _budget(self, options: Options, first_frame: int = 0) -> Budget:
        config = self.config
        return Budget(options, config.frame_rate, config.codebook_size, first_frame, config.window_frames)

    def _quantized(self, clip: torch.Tensor, options: Options) -> Iterator[tuple[torch.Tensor, list[Layer]]]:
        """Each window's latents, and what the quantizer makes of them."""
        for index, latents in enumerate(self._clip_latents(clip)):
            budget = self._budget(options, index * (self.config.window_frames or 0))
            yield latents, encode_within(self.quantizer, latents, budget)

    def _encode_together(self, clips: list[torch.Tensor], options: Options) -> list[ItemTokens]:
        frames = np.array([self._frames(clip) for clip in clips])
        packed = torch.cat([item[:count] for item, count in zip(self._latents(clips), frames, strict=True)])
        return split_items(encode_within(self.quantizer, packed, self._budget(options), frames), frames)

    def _decode_runs(self, codes: torch.Tensor, span: range, first_frame: int, memory: Memory) -> torch.Tensor:
        """Samples for `(layers, frames)` codes, to the end of `span`. Each run between `NO_CODE`s fades in and out."""
        hop, audio = self.config.hop_length, torch.zeros(span.stop * self.config.hop_length, device=self.device)
        for run_start, run_stop in runs((codes[0] != NO_CODE).cpu().numpy()):
            start, stop = max(run_start, span.start), min(run_stop, span.stop)
            if start >= stop:
                continue
            begins, ends = 0 < run_start == start, stop == run_stop < codes.shape[-1]
            if begins:
                memory.clear()
            latents = self._dequantize(codes[:, start:stop])[None]
            if isinstance(self.backbone, CausalBackbone):
                run = self.backbone.decode_next(latents, memory)
            else:
                run = self.backbone.decode_textured(latents, self.config.texture, first_frame + start).float()
            audio[start * hop : stop * hop] = fade_ends(run[0], hop // 2 * begins, hop // 2 * ends)
        return audio

    def _decode_together(self, items: list[torch.Tensor]) -> torch.Tensor:
        """`(batch, samples)` for `(layers, frames)` codes, in one pass. A shorter item holds its last frame."""
        longest = max(codes.shape[-1] for codes in items)
        held = (torch.cat([codes, codes[:, -1:].expand(-1, longest - codes.shape[-1])], -1) for codes in items)
        return self.backbone.decode_textured(
            torch.stack(list(map(self._dequantize, held))), self.config.texture, 0
        ).float()

    def _dequantize(self, codes: torch.Tensor) -> torch.Tensor:
        """`(frames, latent_size)` for `(layers, frames)` codes."""
        config = self.config
        if len(codes) > config.num_codebooks:
            raise ValueError(f"The tokens have {len(codes)} layers, but this model has {config.num_codebooks}.")
        if codes.max() >= config.codebook_size:
            raise ValueError(f"audio_codes must be from 0 to {config.codebook_size - 1}.")
        return self.quantizer.decode(codes.to(self.device))

    @torch.no_grad()
    def _evaluate(self, clips: list[torch.Tensor], options: Options) -> dict[str, Any]:
        items, losses = [], torch.zeros(len(LOSS_NAMES), device=self.device)
        for clip in clips:
            windows = []
            for latents, layers in self._quantized(clip, options):
                losses += len(latents) * replay(self.quantizer, latents, layers, options.layerwise).losses
                windows += split_items(layers)
            items.append(concatenate(windows))
        tokens, hop = to_batch(items, list(map(len, clips))), self.config.hop_length
        decoded = self.decode(**tokens).audio_values
        distortion = self.backbone.distortion(pad_to_frames(list(decoded[:, 0]), hop), pad_to_frames(clips, hop))
        return {
            **tokens,
            **dict(zip(LOSS_NAMES, losses / sum(map(self._frames, clips)), strict=True)),
            "audio_values": decoded,
            "reconstruction_loss": distortion,
        }

    def _train(self, clips: list[torch.Tensor], options: Options, draw: Draw) -> dict[str, Any]:
        audio, frames = pad_to_frames(clips, self.config.hop_length), np.array([self._frames(clip) for clip in clips])
        latents = self.backbone.encode(audio).float()
        # Indices from the host, unlike a mask, do not wait for the device.
        is_real = np.arange(latents.shape[1]) < frames[:, None]
        real = tuple(torch.from_numpy(index).to(self.device) for index in is_real.nonzero())
        depths = None if draw.depths is None else torch.from_numpy(draw.depths.repeat(frames)).to(self.device)

        packed = latents[real]
        if draw.rates is None:
            layers = encode_within(self.quantizer, packed.detach(), self._budget(options), frames)
        else:
            layers = self.quantizer.encode(packed, options, frames, draw.rates)
        quantized = replay(self.quantizer, packed, layers, options.layerwise, depths)
        if torch.is_grad_enabled():
            update_codebooks(quantized.assignments, self.config.codebook_decay)
        # The padding keeps the encoder's own latents, so the decoder sees the silence that the loss expects there.
        decoded, distortion = self.backbone.reconstruct(latents.index_put(real, quantized.latents), audio)
        tokens = to_batch(split_items(layers, frames), list(map(len, clips)))
        samples = torch.arange(max(map(len, clips)), device=self.device)
        return {
            **tokens,
            **dict(zip(LOSS_NAMES, quantized.losses, strict=True)),
            "audio_values": (decoded[:, : len(samples)] * (samples < tokens.audio_lengths[:, None]))[:, None],
            "reconstruction_loss": distortion,
            "latents": latents,
        }


def _finite(latents: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
    if not latents.isfinite().all():
        raise ValueError(f"The encoder overflowed on audio that peaks at {audio.abs().max():g}; full scale is 1.")
    return latents
