"""The codec model."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ..backbones.registry import convert
from ..devices import to_device
from ..hub.bundled import BUNDLED_CODECS
from ..hub.source import Source
from ..quantization.bitrate import count_bits
from ..quantization.codebooks import Codebook
from ..quantization.losses import LOSS_NAMES, QuantizerSample, straight_through_pass, update_codebooks
from ..quantization.options import (
    CONTROL_NAMES,
    MAX_DURATION,
    MAX_FRAMES,
    OPTION_NAMES,
    Options,
    Overrides,
    check_count,
)
from ..quantization.quantizer import Quantizer, move_layers, split_items
from ..quantization.rate_control import encode_items
from ..quantization.segments import expand, stack_padded, to_ends
from ..quantization.vbr import Item
from ..utils import check_names
from .activity import ActivityDetector
from .configuration_lace_codec import LaceCodecConfig
from .defaults import CHUNK_SECONDS, chunk_frames, stream_options
from .feature_extraction_lace import pad_to_frames, split_clips
from .fingerprint import version1_fingerprint
from .outputs import LaceCodecOutput, LaceDecoderOutput, own_names, refuse_foreign
from .pauses import hold_pauses
from .pretrained import LaceCodecPreTrainedModel
from .stream_batches import Value
from .stream_decoder import StreamDecoder
from .stream_encoder import Encoded, StreamEncoder, gain_bits
from .streamers import FrameStreamer
from .streaming import LiveDecoder, LiveDecoders, LiveEncoder, LiveEncoders
from .tokens import LaceTokens, check_scales, check_tokens, frame_starts, from_frame_starts, to_batch
from .windows import Windowing

Output = TypeVar("Output", bound=ModelOutput)

_DECODE_KEYWORDS = ("audio_codes", "durations", "audio_lengths", "audio_scales", "batched", "return_dict")


class LaceCodecModel(LaceCodecPreTrainedModel):
    """A neural audio codec in which each quantizer layer merges frames into segments of its own."""

    belongs_to_tts = False
    """Whether this is a TTS model's `codec`. Its options are then those of the tokens which that model reads."""

    @classmethod
    def from_backbone(
        cls, source: str | os.PathLike[str] | Source | PreTrainedModel, **config_fields: Any
    ) -> "LaceCodecModel":
        """Put LACE on a published codec. The result is in eval mode, and works without fine-tuning.

        Args:
            source: A Hub id with an optional `@revision`, a folder, or a loaded Mimi, DAC, EnCodec, X-Codec or Higgs
                tokenizer of transformers.
            config_fields: Fields of `LaceCodecConfig`, such as the default options.
        """
        if isinstance(source, str) and source in BUNDLED_CODECS:
            raise ValueError(f"{source} is a LACE codec already.")
        found = Source.named(source) if isinstance(source, str | os.PathLike) else source
        fields, weights = convert(found)
        config = LaceCodecConfig(**fields)
        if not fields.keys() & CONTROL_NAMES:
            config = LaceCodecConfig(**fields | config.untuned_options())
        model = cls(config.changed(**config_fields))
        try:
            model.backbone.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"The codec's weights do not fit its config: {str(error)[:600]}") from error
        model.origin = found.origin if isinstance(found, Source) else ""
        model.record_fingerprint()
        model.config.token_fingerprints = [*model.fingerprints(), version1_fingerprint(model.backbone)]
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
        chunk_seconds: float | None = None,
        return_dict: bool | None = True,
        options: Options | None = None,
        **overrides: Any,
    ) -> LaceTokens:
        """Turn audio into tokens. Each clip is coded alone, so its tokens do not depend on the batch.

        Args:
            input_values: `(batch, 1, samples)` floats at the config's sampling rate.
            padding_mask: `(batch, samples)`, 1 for real samples and then 0 for padding.
            batched: Code the clips together, which is faster on a GPU. Padding reaches no clip, but sums round
                otherwise, so a near-tie between two codes may fall the other way.
            chunk_seconds: Give the tokens that `live_encoder` gives in such chunks, joined and without their repeats.
            return_dict: False gives a tuple, as elsewhere in transformers.
            options: All the options as one frozen value, such as `tokens.options`.
            overrides: In its place, any of the config's options for this call. docs/reference/options.md lists them.
        """
        frames = chunk_frames(chunk_seconds, self.config)
        options = stream_options(self.config, own_names(overrides) | {"options": options}, frames)
        clips = split_clips(input_values, padding_mask)
        encoder = StreamEncoder(self.windowing(frames), options)
        windows = _each_stream(encoder.feed, clips, batched)
        return _returned(to_device(_joined(windows, options), self.device), return_dict)

    @torch.no_grad()
    def decode(
        self,
        audio_codes: torch.Tensor | None = None,
        durations: torch.Tensor | None = None,
        audio_lengths: torch.Tensor | None = None,
        audio_scales: torch.Tensor | None = None,
        *,
        batched: bool = False,
        return_dict: bool | None = True,
        **foreign: Any,
    ) -> LaceDecoderOutput:
        """Turn tokens into audio.

        Args:
            audio_codes: `(batch, layers, segments)` integers. The first layers alone decode too, more coarsely.
            durations: `(batch, layers, segments)` in frames. A duration of 0 is padding.
            audio_lengths: `(batch,)` in samples. Without it, each item is a whole number of frames.
            audio_scales: `(batch, frames)`, which undo the gain of `normalize`. Without them, the gain stays.
            batched, return_dict: As for `encode`.
            foreign: Keywords of other codecs, which get an error that says what to write.
        """
        refuse_foreign(foreign)
        check_names(foreign, _DECODE_KEYWORDS, "keyword")
        items = self._frame_codes(audio_codes, durations)
        frames = [codes.shape[-1] for codes in items]
        lengths = _checked_lengths(audio_lengths, frames, self.config.hop_length)
        scales = [None] * len(items) if audio_scales is None else check_scales(audio_scales, frames)
        pieces = [(codes[None], own) for codes, own in zip(items, scales, strict=True)]
        windows = _each_stream(StreamDecoder(self.windowing()).feed, pieces, batched)
        clips = [torch.cat(audio, -1)[:, :length] for audio, length in zip(windows, lengths.tolist(), strict=True)]
        return _returned(LaceDecoderOutput(stack_padded(clips), lengths.to(self.device)), return_dict)

    def forward(
        self,
        input_values: torch.Tensor,
        padding_mask: torch.Tensor | None = None,
        draw: QuantizerSample | None = None,
        *,
        return_loss: bool = True,
        return_dict: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        options: Options | None = None,
        **overrides: Any,
    ) -> LaceCodecOutput:
        """Encode and decode, with losses. The arguments are those of `encode`.

        In eval mode the result is that of `encode` and `decode`, without gradients. In training mode the batch runs
        as one, with gradients, and `draw` may set rates and depths per item. Moving-average codebooks learn from the
        batch, unless gradients are turned off.

        `return_loss` tells `Trainer` that the loss needs no labels. The three keywords after it default to the config's
        fields, and the last two can only be off.
        """
        asked = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        refuse_foreign(name for name, flag in asked.items() if (getattr(self.config, name) if flag is None else flag))
        options = self.config.options(options=options, **own_names(overrides))
        clips = [clip.to(self.device) for clip in split_clips(input_values, padding_mask)]
        if draw is not None and not self.training:
            raise ValueError("draw is for training mode. Call model.train(), or pass options in its place.")
        if self.training:
            outputs = self._train(clips, options, draw or QuantizerSample())
        else:
            outputs = self._evaluate(clips, options)
        if return_loss:
            outputs["loss"] = sum(weight * outputs[name] for name, weight in self.backbone.loss_weights.items())
        output = LaceCodecOutput(**outputs)
        output.options = options
        return _returned(output, self.config.return_dict if return_dict is None else return_dict)

    @torch.no_grad()
    def encode_latents(self, input_values: torch.Tensor, padding_mask: torch.Tensor | None = None) -> torch.Tensor:
        """What `encode` would quantize: `(batch, frames, latent_size)`, with zeros after each item."""
        clips = split_clips(input_values, padding_mask)
        latents = [torch.cat([window.latents for window in self._windows(clip)]) for clip in clips]
        return pad_sequence(latents, batch_first=True)

    # transformers has a method of this name for quantized weights, which this model never has.
    def dequantize(self, tokens: LaceTokens) -> torch.Tensor:  # type: ignore[override]
        """What the decoder gets for these tokens: `(batch, frames, latent_size)`, with zeros after each item."""
        items = self._frame_codes(getattr(tokens, "audio_codes", tokens), getattr(tokens, "durations", None))
        return pad_sequence([self.quantizer.decode(codes.to(self.device)) for codes in items], batch_first=True)

    def decode_latents(self, latents: torch.Tensor) -> torch.Tensor:
        """`(batch, frames, latent_size)` to `(batch, 1, frames * hop_length)` audio. Every frame counts, padding too.

        It has gradients, except on the spectral backbone. For Mimi and DAC, `torch.export` takes it with a free length.
        """
        width = self.config.latent_size
        if not isinstance(latents, torch.Tensor) or latents.ndim != 3 or latents.shape[2] != width:
            found = tuple(latents.shape) if isinstance(latents, torch.Tensor) else type(latents).__name__
            raise ValueError(f"latents must be (batch, frames, {width}), not {found}. Those of DacModel need `.mT`.")
        if not torch.compiler.is_compiling() and not (latents.numel() and latents.isfinite().all()):
            raise ValueError("The latents are empty, or hold NaN or infinite values.")
        with nullcontext() if self.backbone.has_gradients else torch.no_grad():
            if torch.compiler.is_compiling():  # A graph of free length has no windows.
                return self.backbone.decode_textured(latents.to(self.device), self.config.texture, 0)[:, None]
            return StreamDecoder(self.windowing()).decode(latents.mT)[:, None]

    def live_encoder(self, chunk_seconds: float = CHUNK_SECONDS, **options: Any) -> LiveEncoder:
        """An encoder for one stream of audio, which gives tokens for each chunk. It takes `encode`'s options."""
        return LiveEncoder(self.live_encoders(1, chunk_seconds, **options))

    def live_decoder(self) -> LiveDecoder:
        """A decoder for one stream of tokens, in chunks of any length."""
        return LiveDecoder(self.live_decoders(1))

    def live_encoders(self, max_streams: int, chunk_seconds: float = CHUNK_SECONDS, **options: Any) -> LiveEncoders:
        """`live_encoder` for up to `max_streams` streams at a time, which share each pass through the model."""
        frames = chunk_frames(chunk_seconds or 0, self.config)
        chosen = stream_options(self.config, own_names(options), frames)
        return LiveEncoders(self.windowing(frames), chosen, max_streams)

    def live_decoders(self, max_streams: int) -> LiveDecoders:
        """`live_decoder` for up to `max_streams` streams at a time, which share each pass through the model."""
        return LiveDecoders(self.windowing(self.config.window_frames or MAX_FRAMES), max_streams)

    def streamer(self, timeout: float | None = None, end_code: int | None = 0) -> FrameStreamer:
        """For one call of a `generate` that gives a frame of plain codes at a time: an iterator of `(samples,)`.

        Args:
            timeout: The seconds to wait for each frame.
            end_code: A frame that has this code in every layer ends the audio, as CSM's does.
        """
        return FrameStreamer(self.live_decoder(), timeout, end_code)

    def merge(self, tokens: LaceTokens, max_duration: int = 32) -> LaceTokens:
        """Shorten stored codes, such as those of `from_codes`, without their audio.

        They are decoded to find the pauses. Each pause then holds one frame's codes for up to `max_duration` frames,
        and all that can be heard keeps its own.
        """
        check_count("max_duration", max_duration, MAX_DURATION)
        if not isinstance(tokens, LaceTokens):
            raise ValueError(f"merge takes LaceTokens, not {type(tokens).__name__}. Wrap plain codes with from_codes.")
        config = self.config
        audio = self.decode(**tokens).audio_values[:, 0].cpu()
        items = []
        for codes, clip in zip(self._frame_codes(tokens.audio_codes, tokens.durations), audio, strict=True):
            detect = ActivityDetector(config.sampling_rate, config.hop_length)
            importance = detect(clip[: codes.shape[1] * config.hop_length]).importance
            latents = self.quantizer.decode(codes.to(self.device)).detach().cpu()
            starts = hold_pauses(codes, latents, importance, config.frame_rate, max_duration)
            items.append(from_frame_starts(starts))
        codes, durations = (stack_padded(rows).to(tokens.audio_codes.device) for rows in zip(*items, strict=True))
        return LaceTokens(codes, durations, tokens.audio_lengths, tokens.audio_scales)

    def bitrate(self, tokens: LaceTokens, **options: Any) -> float:
        """The bitrate of a batch in bits per second, by the paper's count.

        Tokens from `vbr` or from a bandwidth's search count as a .lace file stores them, since that is what was spent.
        Tokens from `encode` know their options. Of any others, and of aligned ones, durations that all layers share
        count once, and each takes the bits of the config's `max_duration` or of the longest. `options` overrule both.
        """
        check_names(options, OPTION_NAMES, "option")
        made_with = None if getattr(tokens, "is_aligned", False) else getattr(tokens, "options", None)
        if options.get("bandwidth") is not None:
            made_with = self.config.options(**options)
        durations = tokens.durations
        if made_with and (made_with.rate_control == "search" or made_with.vbr):
            bits: float = self._stored_bits(tokens, made_with)
        else:
            known = vars(made_with) if made_with else _evident_options(durations, self.config.max_duration)
            known = known | {name: value for name, value in options.items() if value is not None}
            bits = count_bits(durations, self.config.codebook_size, known["max_duration"], known["layerwise"])
        return bits * self.config.frame_rate / int(durations[:, 0].sum())

    @torch.no_grad()
    def latent_windows(
        self, input_values: torch.Tensor, padding_mask: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        """What `encode` would quantize: `(frames, latent_size)` for each window of each clip."""
        clips = split_clips(input_values, padding_mask)
        return [each.latents for clip in clips for each in self._windows(clip)]

    def windowing(self, chunk_frames: int = 0) -> Windowing:
        """The backbone in the config's windows, or in live chunks of this many frames."""
        self.check_placement()
        return Windowing(self.backbone, self.config, chunk_frames)

    def _stored_bits(self, tokens: LaceTokens, options: Options) -> int:
        """What a batch's codes, durations and gains take in .lace files."""
        budget = self.windowing().budget(options)
        bits = sum(budget.spent(to_ends(item)) for item in tokens.durations)
        if (scales := getattr(tokens, "audio_scales", None)) is not None:
            frames = tokens.durations[:, 0].sum(-1).tolist()
            bits += sum(gain_bits(row[:count]) for row, count in zip(scales, frames, strict=True))
        return bits

    def _frame_codes(self, audio_codes: Any, durations: Any) -> list[torch.Tensor]:
        """Each item's `(layers, frames)` codes, on the host."""
        if isinstance(audio_codes, torch.Tensor) and audio_codes.is_floating_point() and durations is None:
            raise ValueError("These are latents, not codes. Write codec.decode_latents(latents).")
        check_tokens(audio_codes, durations)
        items = list(map(expand, audio_codes.cpu().long(), durations.cpu().long()))
        for codes in items:
            self.config.check_codes(codes)
        return items

    def _frames(self, clip: torch.Tensor) -> int:
        return -(-len(clip) // self.config.hop_length)

    def _windows(self, clip: torch.Tensor, options: Options | None = None) -> Iterator[Encoded]:
        return StreamEncoder(self.windowing(), options).encode(clip)

    def _latents(self, audio: torch.Tensor) -> torch.Tensor:
        """The encoder's `(batch, frames, latent_size)` for `(batch, samples)` in whole frames, in one pass."""
        return self.config.geometry.check_latents(self.backbone.encode(audio), audio).float()

    @torch.no_grad()
    def _evaluate(self, clips: list[torch.Tensor], options: Options) -> dict[str, Any]:
        losses = torch.zeros(len(LOSS_NAMES), device=self.device)
        hop = self.config.hop_length

        def windows(clip: torch.Tensor) -> Iterator[Encoded]:
            for each in self._windows(clip, options):
                layers = move_layers(each.layers, self.device)
                passed = straight_through_pass(self.quantizer, each.latents, layers, options.layerwise)
                losses.add_(len(each.latents) * passed.losses)
                yield each

        tokens = _joined(map(windows, clips), options).to(self.device)
        decoded = self.decode(**tokens).audio_values
        frames = list(map(self._frames, clips))
        # Clip by clip, as the padding of a batch would count as perfect audio.
        distortion = sum(
            count / sum(frames) * self.backbone.distortion(*pad_to_frames([row[: len(clip)], clip], hop).split(1))
            for row, clip, count in zip(decoded[:, 0], clips, frames, strict=True)
        )
        return {
            **tokens,
            **dict(zip(LOSS_NAMES, losses / sum(frames), strict=True)),
            "audio_values": decoded,
            "reconstruction_loss": distortion,
            "predictions": _predictions(tokens, decoded, options),
        }

    def _train(self, clips: list[torch.Tensor], options: Options, sample: QuantizerSample) -> dict[str, Any]:
        audio = pad_to_frames(clips, self.config.hop_length)
        frames = np.array([self._frames(clip) for clip in clips])
        latents = self.checkpointed(self._latents, audio)
        # Indices from the host, unlike a mask, do not wait for the device.
        is_real = np.arange(latents.shape[1]) < frames[:, None]
        real = tuple(torch.from_numpy(index).to(self.device) for index in is_real.nonzero())
        depths = None if sample.depths is None else torch.from_numpy(sample.depths.repeat(frames)).to(self.device)

        packed = latents[real]
        if sample.rates is None:
            budget = self.windowing().budget(options)
            items = [Item.without_audio(budget, count) for count in frames]
            layers = encode_items(self.quantizer, packed.detach(), items, options)
        else:
            layers = self.quantizer.encode(packed, options, frames, sample.rates)
        quantized = straight_through_pass(self.quantizer, packed, layers, options.layerwise, depths)
        if torch.is_grad_enabled():
            update_codebooks(quantized.assignments, self.config.codebook_decay)
        # The padding keeps the encoder's own latents, so the decoder sees the silence that the loss expects there.
        padded = latents.index_put(real, quantized.latents)
        decoded, distortion = self.checkpointed(self.backbone.reconstruct, padded, audio)
        tokens = to_batch(split_items(layers, frames), list(map(len, clips)), options)
        samples = torch.arange(max(map(len, clips)), device=self.device)
        return {
            **tokens,
            **dict(zip(LOSS_NAMES, quantized.losses, strict=True)),
            "audio_values": (decoded[:, : len(samples)] * (samples < tokens.audio_lengths[:, None]))[:, None],
            "reconstruction_loss": distortion,
            "latents": latents,
            "quantized": padded,
        }


def _each_stream(
    feed: Callable[..., Iterable[tuple[int, Value]]], items: Sequence[Any], batched: bool
) -> Iterator[list[Value]]:
    """The windows that a stream coder's `feed` gives for each item. The items are fed all together, or one by one."""
    for batch in [items] if batched else ([item] for item in items):
        windows: list[list[Value]] = [[] for _ in batch]
        for index, window in feed(dict(enumerate(batch)), is_last=True):
            windows[index].append(window)
        yield from windows


def _joined(clips: Iterable[Iterable[Encoded]], options: Options) -> LaceTokens:
    """The batch of tokens, from each clip's windows."""
    items = []
    lengths = []
    scales = []
    for windows in clips:
        pieces = []
        gains = []
        length = 0
        for window in windows:
            pieces.append(frame_starts(split_items(window.layers)[0], window.is_held))
            gains += [] if window.scales is None else [window.scales]
            length += window.num_samples
        items.append(from_frame_starts(torch.cat(pieces, -1)))
        lengths.append(length)
        scales.append(torch.cat(gains) if gains else None)
    return to_batch(items, lengths, options, scales)


def _checked_lengths(audio_lengths: Any, frames: list[int], hop: int) -> torch.Tensor:
    """`(batch,)` samples on the host, which are whole frames unless they are given."""
    lengths = torch.tensor(frames) * hop if audio_lengths is None else torch.as_tensor(audio_lengths).cpu()
    if lengths.is_floating_point() or (-(-lengths.long() // hop)).tolist() != frames:
        raise ValueError(f"audio_lengths {lengths.tolist()} do not fit durations of {frames} frames of {hop} samples.")
    return lengths


def _evident_options(durations: torch.Tensor, max_duration: int) -> Overrides:
    """What `(batch, layers, segments)` durations show of the options that decide their cost."""
    is_layerwise = bool((durations != durations[:, :1]).any())
    return {"layerwise": is_layerwise, "max_duration": max(max_duration, int(durations.max()))}


def _predictions(tokens: LaceTokens, audio: torch.Tensor, options: Options) -> dict[str, torch.Tensor]:
    """The same keys for every batch, each with time as its second axis."""
    frames = int(tokens.durations[:, 0].sum(-1).max())
    scales = {"audio_scales": audio.new_ones(len(audio), frames)} if options.normalize else {}
    by_time = {"audio_values": audio[:, 0], "audio_codes": tokens.audio_codes.mT, "durations": tokens.durations.mT}
    return scales | dict(tokens) | by_time


def _returned(output: Output, return_dict: bool | None) -> Output:
    """A tuple has the same members whatever the audio, so it leaves out the scales, and the predictions with them."""
    if return_dict is not False:
        return output
    return cast(Output, tuple(value for name, value in output.items() if name not in ("audio_scales", "predictions")))
