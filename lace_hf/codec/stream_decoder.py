"""The one way out of a backbone, for tensors, files and live coding: streams of any length, window by window."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..devices import to_device
from ..format.contents import NO_CODE
from .gain import envelope
from .stream_batches import Key, Step, StreamStates, forked, grouped, of_like_length, rounds
from .windows import Chunker, Crossfade, Window, Windowing, fade_ends, runs

Piece = tuple[torch.Tensor | None, torch.Tensor | None]
"""The next frames of a stream, and their scales."""


class _Run(NamedTuple):
    """Frames with no silence among them, from the `start` of their window on. Silence may lie on either side."""

    frames: torch.Tensor
    start: int
    first_frame: int
    begins: bool
    ends: bool


class _Sink:
    """One stream on its way from the backbone."""

    def __init__(self, windowing: Windowing, first_frame: int, lead: int, is_eager: bool) -> None:
        self.windowing, self.frame, self.lead = windowing, first_frame + lead, lead
        # One frame on either side shows where silence begins and ends. Live coding does not wait for that.
        before, after = max(windowing.context, 1), max(windowing.look_ahead, not windowing.chunk_frames)
        self.chunker = Chunker(windowing.longest, before, after, is_eager, start=lead)
        self.crossfade = Crossfade(windowing.config.hop_length)
        # Those of the frames that are yet to be given out, after that of the last one that was.
        self.scales = torch.zeros(1)

    def windows(self, frames: torch.Tensor | None, scales: torch.Tensor | None, is_last: bool) -> Iterator[Window]:
        """Those that these frames complete, or if the stream ends with them, all that are left."""
        if frames is not None:
            self.scales = torch.cat([self.scales, torch.ones(frames.shape[-1]) if scales is None else scales.cpu()])
        return self.chunker.feed(frames, is_last)

    def runs(self, window: Window) -> Iterator[_Run]:
        """What the backbone must decode of a window."""
        (frames, start, stop), context, length = window, self.windowing.context, window.values.shape[-1]
        self.windowing.check_length(stop - start)
        is_coded = np.ones(length, bool) if frames.is_floating_point() else (frames[0, 0] != NO_CODE).cpu().numpy()
        for run_start, run_stop in runs(is_coded):
            first, last = max(run_start, start - max(context, self.lead)), min(run_stop, stop + context)
            if first < last and is_coded[first]:
                begins, ends = 0 < run_start == first, last == run_stop < length
                yield _Run(frames[..., first:last], first, self.frame - start + first, begins, ends)

    def join(self, window: Window, decoded: Iterable[tuple[_Run, torch.Tensor]]) -> torch.Tensor:
        """The window's audio, from that of its runs."""
        (frames, start, stop), hop = window, self.windowing.config.hop_length
        seen = min(stop + self.windowing.context, frames.shape[-1])
        audio = torch.zeros(len(frames), seen * hop, device=self.windowing.device)
        for run, own in decoded:
            faded = fade_ends(own, hop // 2 * run.begins, hop // 2 * run.ends)
            audio[:, run.start * hop : run.start * hop + own.shape[1]] = faded
        audio = self.crossfade.join(Window(audio, start * hop, stop * hop))
        scales = self.scales[self.lead :][: 1 + stop - start]
        self.frame, self.lead, self.scales = self.frame + stop - start, 0, self.scales[self.lead + stop - start :]
        is_unity = ((scales == 1) | (scales == 0)).all()
        return audio if is_unity else audio * envelope(to_device(scales[None], audio.device), hop)[:, hop:]


class StreamDecoder:
    """Turns streams of frames into `(batch, samples)` audio. A stream that has no key is `None`.

    The frames are `(batch, layers, frames)` codes, or `(batch, latent_size, frames)` latents. In a batch of one, frames
    of `NO_CODE` are silent, and the runs between them fade in and out. Among several streams, each is a batch of one.

    Args:
        first_frame: Where a stream starts in its audio. Noise substitution is tied to that.
        lead: This many first frames are only context, and give no audio.
        is_eager: Decode what has come, and do not wait for a whole window.
    """

    def __init__(self, windowing: Windowing, first_frame: int = 0, lead: int = 0, is_eager: bool = False) -> None:
        self.windowing, self._new_sink = windowing, functools.partial(_Sink, windowing, first_frame, lead, is_eager)
        self.streams, self._states = dict[Any, _Sink](), StreamStates(windowing.backbone.stacks_state)

    def push(self, frames: torch.Tensor, scales: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        """Take any number of frames, and yield the audio of the windows that they complete.

        `(frames,)` scales undo a gain, and are 0 for silent frames.
        """
        return (audio for _, audio in self.feed({None: (frames, scales)}))

    def flush(self) -> Iterator[torch.Tensor]:
        """End the stream, and yield the audio that is left."""
        return (audio for _, audio in self.feed({None: (None, None)}, is_last=True))

    def decode(self, frames: torch.Tensor) -> torch.Tensor:
        """All the audio of a stream."""
        return torch.cat([audio for _, audio in self.feed({None: (frames, None)}, is_last=True)], -1)

    def feed(self, pieces: Mapping[Key, Piece], is_last: bool = False) -> Iterator[tuple[Key, torch.Tensor]]:
        """`push` for several streams at once. The pieces may be their last."""
        self.streams |= {key: self._new_sink() for key in pieces if key not in self.streams}
        windows = {key: self.streams[key].windows(*piece, is_last) for key, piece in pieces.items()}
        return self._decode(windows, is_last)

    def copy(self, keys: Iterable[Hashable]) -> "StreamDecoder":
        """A decoder in which these streams go on from here, and leave this one as it is."""
        return forked(self, keys, ("chunker", "crossfade"))

    def _decode(self, streams: Mapping[Key, Iterator[Window]], is_last: bool) -> Iterator[tuple[Key, torch.Tensor]]:
        for windows in rounds(streams):
            decoded: dict[Key, list[tuple[_Run, torch.Tensor]]] = {key: [] for key in windows}
            for next_runs in rounds({key: self.streams[key].runs(window) for key, window in windows.items()}):
                for key, audio in self._audio(next_runs, is_last).items():
                    decoded[key].append((next_runs[key], audio))
            yield from ((key, self.streams[key].join(window, decoded[key])) for key, window in windows.items())
        for key in streams if is_last else ():
            del self.streams[key]
            self._states.drop(key)

    def _audio(self, next_runs: Mapping[Key, _Run], is_last: bool) -> dict[Key, torch.Tensor]:
        backbone, config, latents = self.windowing.backbone, self.windowing.config, self._latents(next_runs)

        def can_pad(key: Key) -> bool:
            """A run that is not all of its stream needs the state, or its place in the noise, if there is any."""
            frames, _, first_frame, *_ = next_runs[key]
            is_whole = is_last and first_frame == 0 and frames.shape[-1] < self.windowing.longest
            return is_whole or not (backbone.has_state or backbone.has_texture)

        def step(first_frame: int) -> Step:
            return lambda values, state: backbone.decode_window(values, state, config.texture, first_frame)

        for key in (key for key, run in next_runs.items() if run.begins):
            self._states.drop(key)
        found = dict[Key, torch.Tensor]()
        for keys in of_like_length({key: latents[key].shape[1] for key in next_runs if can_pad(key)}):
            clips = backbone.decode_batch([latents[key][0] for key in keys], config.texture)
            found.update((key, clip[None]) for key, clip in zip(keys, clips, strict=True))
        rest = [key for key in next_runs if key not in found]
        for keys in grouped(rest, lambda key: backbone.has_texture and next_runs[key].first_frame):
            found |= self._states.run(step(next_runs[keys[0]].first_frame), {key: latents[key] for key in keys})
        return {key: config.geometry.check_audio(audio, latents[key]).float() for key, audio in found.items()}

    def _latents(self, next_runs: Mapping[Key, _Run]) -> dict[Key, torch.Tensor]:
        """`(batch, frames, latent_size)` for each. Streams that have the same layers look up their codes together."""
        quantizer, found = self.windowing.backbone.quantizer, dict[Key, torch.Tensor]()
        for keys in grouped(next_runs, lambda key: next_runs[key].frames.shape[1]):
            frames = to_device(torch.cat([next_runs[key].frames for key in keys], -1), self.windowing.device)
            latents = frames.mT if frames.is_floating_point() else torch.stack(list(map(quantizer.decode, frames)))
            found.update(zip(keys, latents.split([next_runs[key].frames.shape[-1] for key in keys], 1), strict=True))
        return found
