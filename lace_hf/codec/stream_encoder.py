"""The one way into a backbone, for tensors, files and streaming: streams of any length, window by window.

Several streams go through the backbone and the quantizer together. Only those two run on the model's device. The
tokens, and all that is particular to a stream, stay on the host.
"""

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..devices import to_device
from ..format.bits import GAIN_BITS
from ..quantization.holding import HeldCodes, can_hold, encode_chunks, faintest_codes
from ..quantization.lace import Layer
from ..quantization.options import Options
from ..quantization.quantizer import move_layers, split_layers
from ..quantization.rate_control import encode_items
from ..quantization.segments import Bools, Floats, Ints
from ..quantization.vbr import Item, SpeechError
from .activity import ActivityDetector
from .gain import Normalizer, emphasize_faint
from .stream_batches import Key, StreamStates, of_like_length, rounds
from .windows import Chunker, Window, Windowing, runs

_Tokens = tuple[list[Layer], torch.Tensor | None]


class Encoded(NamedTuple):
    """A window or a part of one, with its `(frames, latent_size)` latents. A skipped part has no latents or layers.

    The layers are on the host. With `normalize`, it has the `(frames,)` scales that undo the gain. A chunk under
    `vbr` has `(layers,)` `is_held`, which is true where the first segment only goes on from the chunk before.
    """

    num_samples: int
    latents: torch.Tensor
    layers: list[Layer]
    scales: torch.Tensor | None = None
    is_held: torch.Tensor | None = None


class StreamEncoder:
    """Turns streams of audio into latents, and given options, into tokens. Each stream goes by a key.

    Args:
        stores_chunks: The chunks go into a file, where a code that is held costs as much as a new one.
    """

    def __init__(self, windowing: Windowing, options: Options | None = None, stores_chunks: bool = False) -> None:
        self._holds_codes = bool(windowing.chunk_frames and options and can_hold(options) and not stores_chunks)
        self.windowing = windowing
        self.options = options
        self.streams: dict[Any, _Stream] = {}
        self._states = StreamStates(windowing.backbone.stacks_state)
        self._faintest: Ints | None = None

    @torch.no_grad()
    def feed(self, pieces: Mapping[Key, torch.Tensor | None], is_last: bool = False) -> Iterator[tuple[Key, Encoded]]:
        """Take `(samples,)` of several streams, and yield the windows that they complete. They may be the last."""
        given = {key: piece for key, piece in pieces.items() if piece is not None}
        if self.options is not None and (self.options.vbr or self.options.normalize):
            given = _on_host(given)
        for parts in rounds({key: self._stream(key).parts(given.get(key), is_last) for key in pieces}):
            coded = {key: part for key, part in parts.items() if not part.is_skipped}
            latents = self._latents(coded, is_last) if coded else {}
            quantize = self._hold if self._holds_codes else self._quantize
            tokens = quantize(coded, latents, self.options) if coded and self.options else {}
            for key, part in parts.items():
                if part.is_skipped:
                    self._states.drop(key)  # The decoder starts afresh after silence, so the encoder does too.
                layers, is_held = tokens.get(key, ([], None))
                yield key, Encoded(part.num_samples, latents.get(key, torch.empty(0)), layers, part.scales, is_held)
        if is_last:
            for key in pieces:
                del self.streams[key]
                self._states.drop(key)

    def encode(self, clip: torch.Tensor) -> Iterator[Encoded]:
        """Yield all the windows of one stream that is `(samples,)` long."""
        return (window for _, window in self.feed({None: clip}, is_last=True))

    def skip(self, key: Hashable, frames: range) -> None:
        """Leave these frames of a stream uncoded, as they are silent. Say so before their samples are fed."""
        stream = self._stream(key)
        stream.skipped = [each for each in stream.skipped if each.stop > stream.frame] + [frames]

    def copy(self, keys: Iterable[Hashable]) -> "StreamEncoder":
        """An encoder in which these streams go on from here, and leave this one as it is."""
        other = copy.copy(self)
        other.streams = self.streams | {key: self.streams[key].copy() for key in keys if key in self.streams}
        other._states = self._states.copy()
        return other

    def _stream(self, key: Hashable) -> "_Stream":
        if key not in self.streams:
            self.streams[key] = _Stream(self.windowing, self.options)
        return self.streams[key]

    def _latents(self, parts: Mapping[Key, "_Part"], is_last: bool) -> dict[Key, torch.Tensor]:
        """The backbone's `(frames, latent_size)` for each part, without its context."""
        backbone = self.windowing.backbone
        geometry = self.windowing.config.geometry
        hop = geometry.hop_length
        device = self.windowing.device
        clips = {key: to_device(part.audio, device) for key, part in parts.items()}

        def can_pad(key: Key) -> bool:
            """Only a window that needs no state, and leaves none."""
            is_whole_stream = is_last and key not in self._states and len(clips[key]) < hop * self.windowing.longest
            return is_whole_stream or not backbone.has_state

        found: dict[Key, torch.Tensor] = {}
        for keys in of_like_length({key: len(clip) for key, clip in clips.items() if can_pad(key)}):
            items = backbone.encode_batch([clips[key] for key in keys], hop)
            found.update((key, latents[None]) for key, latents in zip(keys, items, strict=True))
        rest = {key: clip[None] for key, clip in clips.items() if key not in found}
        found |= self._states.run(lambda audio, state: backbone.encode_window(audio, hop, state), rest)

        for key, clip in clips.items():
            geometry.check_latents(found[key], clip[None])
        _check_finite(list(found.values()), list(clips.values()))
        return {key: found[key][0, part.own.start // hop : -(-part.own.stop // hop)] for key, part in parts.items()}

    def _quantize(
        self, parts: Mapping[Key, "_Part"], latents: Mapping[Key, torch.Tensor], options: Options
    ) -> dict[Key, _Tokens]:
        is_chunk = self.windowing.chunk_frames > 0
        items = [self.streams[key].item(part, len(latents[key]), options) for key, part in parts.items()]
        packed = torch.cat(list(latents.values()))
        layers = encode_items(self.windowing.backbone.quantizer, packed, items, options, is_chunk)

        item_layers = split_layers(move_layers(layers, "cpu"), np.array([item.num_frames for item in items]))
        if options.bandwidth is not None and not is_chunk:
            for key, item, own in zip(parts, items, item_layers, strict=True):
                self.streams[key].open_span = item.budget.left_open(np.stack([layer.ends for layer in own]))
        return {key: (own, None) for key, own in zip(parts, item_layers, strict=True)}

    def _hold(
        self, parts: Mapping[Key, "_Part"], latents: Mapping[Key, torch.Tensor], options: Options
    ) -> dict[Key, _Tokens]:
        quantizer = self.windowing.backbone.quantizer
        if self._faintest is None:
            every_code = torch.arange(self.windowing.config.codebook_size, device=self.windowing.device)
            self._faintest = faintest_codes(quantizer, options.num_quantizers, every_code)
        pasts = {key: self.streams[key].held_codes(options, self._faintest) for key in parts}
        importance = {key: np.asarray(part.importance) for key, part in parts.items()}
        chunks = [pasts[key].next_chunk(importance[key], part.has_new_gain) for key, part in parts.items()]
        coded = encode_chunks(quantizer, torch.cat(list(latents.values())), chunks, options)
        tokens: dict[Key, _Tokens] = {}
        for key, own in zip(parts, coded, strict=True):
            pasts[key].update(own, importance[key])
            tokens[key] = own.layers(), torch.from_numpy(~own.is_start[:, 0])
        return tokens


class _Part(NamedTuple):
    """A stretch of a window that is all coded or all skipped. Of its `audio`, the `own` samples are not context.

    It has each frame's importance and scale if the options need them.
    """

    audio: torch.Tensor
    own: slice
    first_frame: int
    is_skipped: bool = False
    importance: Floats | None = None
    scales: torch.Tensor | None = None
    has_new_gain: bool = False

    @property
    def num_samples(self) -> int:
        return int(self.own.stop - self.own.start)


class _Stream:
    """One stream on its way to the backbone."""

    def __init__(self, windowing: Windowing, options: Options | None) -> None:
        self.windowing = windowing
        self.options = options
        self.frame = 0
        self.skipped: list[range] = []
        self.open_span: Bools | None = None

        config = windowing.config
        hop = config.hop_length
        self.chunker = Chunker(hop * windowing.longest, hop * windowing.context, hop * windowing.look_ahead)
        self.detect = ActivityDetector(config.sampling_rate, hop)
        self.normalize = Normalizer(config.frame_rate, hop, is_live=windowing.chunk_frames > 0)
        self.speech_error = SpeechError()
        self.held: HeldCodes | None = None

    def copy(self) -> "_Stream":
        """No tensor or array is changed in place, so shallow copies will do."""
        other = copy.copy(self)
        other.chunker = copy.copy(self.chunker)
        other.detect = copy.copy(self.detect)
        other.normalize = copy.copy(self.normalize)
        other.speech_error = copy.copy(self.speech_error)
        other.held = self.held and replace(self.held, speech_error=other.speech_error)
        return other

    def parts(self, samples: torch.Tensor | None, is_last: bool) -> Iterator[_Part]:
        """Those of the windows that these samples complete, or if the stream ends with them, of all that are left."""
        return itertools.chain.from_iterable(map(self._split, self.chunker.feed(samples, is_last)))

    def held_codes(self, options: Options, first: Ints) -> HeldCodes:
        """Its past, which begins with these `(layers,)` codes."""
        if self.held is None:
            windowing = self.windowing
            self.held = HeldCodes(options, windowing.config.sizes, windowing.chunk_frames, self.speech_error, first)
        return self.held

    def item(self, part: _Part, num_frames: int, options: Options) -> Item:
        """What the quantizer needs to know of a part."""
        budget = self.windowing.budget(options, part.first_frame)
        budget = replace(budget, reserved_bits=gain_bits(part.scales), open_span=self.open_span)
        if part.importance is None:
            return Item.without_audio(budget, num_frames)
        # A frame that can be heard is a step of its own.
        is_heard = part.importance >= 1
        is_boundary = is_heard[:-1] | is_heard[1:]
        if part.scales is not None:
            # Or a pause could get the codes of amplified speech.
            is_boundary |= part.scales.diff().numpy() != 0
        return Item(budget, part.importance, np.append(is_boundary, True), self.speech_error)

    def _split(self, window: Window) -> Iterator[_Part]:
        hop = self.windowing.config.hop_length
        context = self.windowing.context * hop
        num_frames = -(-(window.stop - window.start) // hop)
        self.windowing.check_length(num_frames)
        first_frame = self.frame
        self.frame += num_frames

        is_skipped = np.zeros(num_frames, bool)
        for frames in self.skipped:
            is_skipped[max(frames.start - first_frame, 0) : max(frames.stop - first_frame, 0)] = True
        for first, last in runs(is_skipped):
            start = window.start + first * hop
            stop = min(window.start + last * hop, window.stop)
            seen_from = max(start - context, 0)
            own = slice(start - seen_from, stop - seen_from)
            part = _Part(window.values[seen_from : stop + context], own, first_frame + first, bool(is_skipped[first]))
            if part.is_skipped:
                self.normalize.gain = None
                self.open_span = None
            yield part if part.is_skipped or self.options is None else self._analyzed(part, self.options)

    def _analyzed(self, part: _Part, options: Options) -> _Part:
        """The part at its best level, and with the importance of its frames, as far as the options ask for those."""
        gain = self.normalize.gain
        audio, scales = self.normalize(part.audio) if options.normalize else (part.audio, None)
        if not options.vbr:
            return part._replace(audio=audio, scales=scales)
        activity = self.detect(part.audio[part.own])
        depends_on_level = self.windowing.backbone.depends_on_level
        importance = emphasize_faint(activity, scales) if depends_on_level else activity.importance
        return part._replace(
            audio=audio, importance=importance, scales=scales, has_new_gain=gain != self.normalize.gain
        )


def gain_bits(scales: torch.Tensor | None) -> int:
    """What the changes in `(..., frames)` scales cost. The value that a block or a chunk starts with is framing."""
    return 0 if scales is None else GAIN_BITS * int(scales.diff().count_nonzero())


def _on_host(pieces: dict[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
    """In one transfer, as each one waits for the device."""
    if all(piece.is_cpu for piece in pieces.values()):
        return pieces
    moved = torch.cat(list(pieces.values())).cpu()
    return dict(zip(pieces, moved.split([len(piece) for piece in pieces.values()]), strict=True))


def _check_finite(latents: Sequence[torch.Tensor], clips: Sequence[torch.Tensor]) -> None:
    """Raise if the encoder overflowed on one of these clips."""
    if not torch.cat(list(latents), 1).isfinite().all():
        peak = max(float(clip.abs().max()) for clip in clips)
        raise ValueError(f"The encoder overflowed on audio that peaks at {peak:g}; full scale is 1.")
