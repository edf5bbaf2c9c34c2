"""The one way into a backbone, for tensors, files and live coding: streams of any length, window by window.

Several streams go through the backbone and the quantizer together. Only those two run on the model's device. The
tokens, and all that is particular to a stream, stay on the host.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from ..devices import to_device
from ..format.bits import GAIN_BITS
from ..quantization.lace import Layer
from ..quantization.options import Options
from ..quantization.quantizer import move_layers, split_layers
from ..quantization.rate_control import encode_capped, whole_segments
from ..quantization.segments import Bools, Floats
from ..quantization.vbr import SpeechError, encode_variably
from .activity import ActivityDetector
from .gain import Normalizer, emphasize_faint
from .stream_batches import Key, StreamStates, forked, of_like_length, rounds
from .windows import Chunker, Window, Windowing, runs


class Encoded(NamedTuple):
    """A window or a part of one, with its `(frames, latent_size)` latents. A skipped part has no latents or layers.

    The layers are on the host. With `normalize`, it has the `(frames,)` scales that undo the gain.
    """

    num_samples: int
    latents: torch.Tensor
    layers: list[Layer]
    scales: torch.Tensor | None = None


class _Part(NamedTuple):
    """A stretch of a window, of which the `own` samples are not context. A skipped one has no `audio`.

    It has each frame's importance and scale if the options need them.
    """

    audio: torch.Tensor | None
    own: slice
    first_frame: int
    importance: Floats | None = None
    scales: torch.Tensor | None = None


class _Source:
    """One stream on its way to the backbone."""

    def __init__(self, windowing: Windowing, options: Options | None) -> None:
        self.windowing, self.options, hop = windowing, options, windowing.config.hop_length
        self.chunker = Chunker(hop * windowing.longest, hop * windowing.context, hop * windowing.look_ahead)
        self.frame, self.skipped, self.error = 0, list[range](), SpeechError()
        self.open_span: Bools | None = None
        self.detect = ActivityDetector(windowing.config.sampling_rate, hop)
        self.normalize = Normalizer(windowing.config.frame_rate, hop, is_live=windowing.chunk_frames > 0)

    def parts(self, samples: torch.Tensor | None, is_last: bool) -> Iterator[_Part]:
        """Those of the windows that these samples complete, or if the stream ends with them, of all that are left."""
        return itertools.chain.from_iterable(map(self._split, self.chunker.feed(samples, is_last)))

    def _split(self, window: Window) -> Iterator[_Part]:
        (audio, window_start, window_stop), hop = window, self.windowing.config.hop_length
        is_coded, context = np.ones(-(-(window_stop - window_start) // hop), bool), self.windowing.context * hop
        self.windowing.check_length(len(is_coded))
        frame, self.frame = self.frame, self.frame + len(is_coded)
        for each in self.skipped:
            is_coded[max(each.start - frame, 0) : max(each.stop - frame, 0)] = False
        for first, last in runs(is_coded):
            start, stop = window_start + first * hop, min(window_start + last * hop, window_stop)
            seen_from = max(start - context, 0)
            own = slice(start - seen_from, stop - seen_from)
            if is_coded[first]:
                yield self._prepared(_Part(audio[seen_from : stop + context], own, frame + first))
            else:
                self.normalize.gain = self.open_span = None
                yield _Part(None, own, frame + first)

    def _prepared(self, part: _Part) -> _Part:
        if part.audio is None or self.options is None:
            return part
        audio, scales = self.normalize(part.audio) if self.options.normalize else (part.audio, None)
        if not self.options.vbr:
            return part._replace(audio=audio, scales=scales)
        activity = self.detect(part.audio[part.own])
        depends_on_level = self.windowing.backbone.depends_on_level
        importance = emphasize_faint(activity, scales) if depends_on_level else activity.importance
        return part._replace(audio=audio, importance=importance, scales=scales)


def _listens(options: Options | None) -> bool:
    return options is not None and bool(options.vbr or options.normalize)


class StreamEncoder:
    """Turns streams of audio into latents, and given options, into tokens. A stream that has no key is `None`."""

    def __init__(self, windowing: Windowing, options: Options | None = None) -> None:
        self.windowing, self.options = windowing, options
        self.streams, self._states = dict[Any, _Source](), StreamStates(windowing.backbone.stacks_state)

    def push(self, samples: torch.Tensor) -> Iterator[Encoded]:
        """Take `(samples,)` of any length, and yield the windows that they complete."""
        return (each for _, each in self.feed({None: samples}))

    def flush(self) -> Iterator[Encoded]:
        """End the stream, and yield what is left."""
        return (each for _, each in self.feed({None: None}, is_last=True))

    def encode(self, clip: torch.Tensor) -> Iterator[Encoded]:
        """Yield all the windows of a stream that is `(samples,)` long."""
        return (each for _, each in self.feed({None: clip}, is_last=True))

    def skip(self, frames: range) -> None:
        """Leave these frames uncoded, as they are silent. Say so before their samples are pushed."""
        source = self._source(None)
        source.skipped = [each for each in source.skipped if each.stop > source.frame] + [frames]

    @torch.no_grad()
    def feed(self, pieces: Mapping[Key, torch.Tensor | None], is_last: bool = False) -> Iterator[tuple[Key, Encoded]]:
        """Take `(samples,)` of several streams, and yield the windows that they complete. They may be the last."""
        given = {key: each for key, each in pieces.items() if each is not None}
        if _listens(self.options) and not all(each.is_cpu for each in given.values()):
            on_host = torch.cat(list(given.values())).cpu().split(list(map(len, given.values())))
            given = dict(zip(given, on_host, strict=True))
        for parts in rounds({key: self._source(key).parts(given.get(key), is_last) for key in pieces}):
            coded = {key: part for key, part in parts.items() if part.audio is not None}
            latents = self._latents(coded, is_last) if coded else {}
            layers = self._quantize(coded, latents) if coded and self.options else {}
            for key, (_, own, _, _, scales) in parts.items():
                if key not in coded:
                    self._states.drop(key)  # The decoder starts afresh after silence, so the encoder does too.
                yield key, Encoded(own.stop - own.start, latents.get(key, torch.empty(0)), layers.get(key, []), scales)
        for key in pieces if is_last else ():
            del self.streams[key]
            self._states.drop(key)

    def copy(self, keys: Iterable[Hashable]) -> "StreamEncoder":
        """An encoder in which these streams go on from here, and leave this one as it is."""
        return forked(self, keys, ("chunker", "detect", "normalize", "error"))

    def _source(self, key: Hashable) -> _Source:
        if key not in self.streams:
            self.streams[key] = _Source(self.windowing, self.options)
        return self.streams[key]

    def _latents(self, parts: Mapping[Key, _Part], is_last: bool) -> dict[Key, torch.Tensor]:
        backbone, geometry, device = self.windowing.backbone, self.windowing.config.geometry, self.windowing.device
        hop, longest = geometry.hop_length, geometry.hop_length * self.windowing.longest
        clips = {key: to_device(part.audio, device) for key, part in parts.items() if part.audio is not None}

        def can_pad(key: Key) -> bool:
            """Only a window that needs no state, and leaves none."""
            return not backbone.has_state or (is_last and key not in self._states and len(clips[key]) < longest)

        found = dict[Key, torch.Tensor]()
        for keys in of_like_length({key: len(clip) for key, clip in clips.items() if can_pad(key)}):
            items = backbone.encode_batch([clips[key] for key in keys], hop)
            found.update((key, latents[None]) for key, latents in zip(keys, items, strict=True))
        rest = {key: clip[None] for key, clip in clips.items() if key not in found}
        found |= self._states.run(lambda audio, state: backbone.encode_window(audio, hop, state), rest)
        for key, clip in clips.items():
            geometry.check_latents(found[key], clip[None])
        _check_finite(list(found.values()), list(clips.values()))
        return {key: found[key][0, own.start // hop : -(-own.stop // hop)] for key, (_, own, *_) in parts.items()}

    def _quantize(self, parts: Mapping[Key, _Part], latents: Mapping[Key, torch.Tensor]) -> dict[Key, list[Layer]]:
        options, quantizer = cast(Options, self.options), self.windowing.backbone.quantizer
        packed, lengths = torch.cat(list(latents.values())), np.array(list(map(len, latents.values())))
        sources = [self.streams[key] for key in parts]
        budgets = [
            replace(self.windowing.budget(options, frame), reserved_bits=gain_bits(scales), earlier=source.open_span)
            for source, (_, _, frame, _, scales) in zip(sources, parts.values(), strict=True)
        ]
        if options.vbr:
            errors = [source.error for source in sources]
            importance = np.concatenate([part.importance for part in parts.values()])
            step_ends = np.concatenate(list(map(_step_ends, parts.values())))
            layers = encode_variably(quantizer, packed, lengths, budgets, errors, importance, step_ends)
        else:
            rates = None
            if self.windowing.chunk_frames and options.rates:
                rates = np.stack([whole_segments(np.array(options.rates), n, options.layerwise) for n in lengths], 1)
            if options.bandwidth is None:
                layers = quantizer.encode(packed, options, lengths, rates)
            else:
                layers = encode_capped(quantizer, packed, lengths, budgets, rates)
        items = split_layers(move_layers(layers, "cpu"), lengths)
        if options.bandwidth is not None and not self.windowing.chunk_frames:
            for source, budget, own in zip(sources, budgets, items, strict=True):
                source.open_span = budget.open_span(np.stack([layer.ends for layer in own]))
        return dict(zip(parts, items, strict=True))


def _step_ends(part: _Part) -> Bools:
    """`(frames,)`, true where a step must end.

    A frame that can be heard is a step of its own. A step also ends where the gain changes, or a pause could get the
    codes of amplified speech.
    """
    is_heard = cast(Floats, part.importance) >= 1
    is_boundary = is_heard[:-1] | is_heard[1:]
    if part.scales is not None:
        is_boundary |= part.scales.diff().numpy() != 0
    return np.append(is_boundary, True)


def _check_finite(latents: Sequence[torch.Tensor], clips: Sequence[torch.Tensor]) -> None:
    """Raise if the encoder overflowed on one of these clips."""
    if not torch.cat(list(latents), 1).isfinite().all():
        peak = max(float(clip.abs().max()) for clip in clips)
        raise ValueError(f"The encoder overflowed on audio that peaks at {peak:g}; full scale is 1.")


def gain_bits(scales: torch.Tensor | None) -> int:
    """What the changes in `(..., frames)` scales cost. The value that a block or a chunk starts with is framing."""
    return 0 if scales is None else GAIN_BITS * int(scales.diff().count_nonzero())
