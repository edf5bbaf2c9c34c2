"""The one way out of a backbone, for tensors, files and streaming: streams of any length, window by window."""

import copy
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..backbones import StreamingState
from ..devices import to_device
from ..format.contents import NO_CODE
from .gain import envelope
from .stream_batches import Key, StreamStates, grouped, of_like_length, rounds
from .windows import Chunker, Crossfade, Window, Windowing, fade_ends, runs

Piece = tuple[torch.Tensor | None, torch.Tensor | None]
"""The next frames of a stream, and the `(frames,)` scales that undo their gain. Those are 0 for silent frames."""


class StreamDecoder:
    """Turns streams of frames into `(batch, samples)` audio. Each stream goes by a key.

    The frames are `(batch, layers, frames)` codes, or `(batch, latent_size, frames)` latents. In a batch of one, frames
    of `NO_CODE` are silent, and the runs between them fade in and out. Among several streams, each is a batch of one.

    Args:
        first_frame: Where a stream starts in its audio. Noise substitution is tied to that.
        lead: This many first frames are only context, and give no audio.
        is_eager: Decode what has come, and do not wait for a whole window.
    """

    def __init__(self, windowing: Windowing, first_frame: int = 0, lead: int = 0, is_eager: bool = False) -> None:
        self.windowing = windowing
        self.streams: dict[Any, _Stream] = {}
        self._new_stream = functools.partial(_Stream, windowing, first_frame, lead, is_eager)
        self._states = StreamStates(windowing.backbone.stacks_state)

    def feed(self, pieces: Mapping[Key, Piece], is_last: bool = False) -> Iterator[tuple[Key, torch.Tensor]]:
        """Take frames of several streams, and yield the audio of each window that they complete, or of all the rest."""
        self.streams |= {key: self._new_stream() for key in pieces if key not in self.streams}
        windows = {key: self.streams[key].windows(*piece, is_last) for key, piece in pieces.items()}
        return self._decode(windows, is_last)

    def decode(self, frames: torch.Tensor) -> torch.Tensor:
        """All the audio of one stream."""
        return torch.cat([audio for _, audio in self.feed({None: (frames, None)}, is_last=True)], -1)

    def copy(self, keys: Iterable[Hashable]) -> "StreamDecoder":
        """A decoder in which these streams go on from here, and leave this one as it is."""
        other = copy.copy(self)
        other.streams = self.streams | {key: self.streams[key].copy() for key in keys if key in self.streams}
        other._states = self._states.copy()
        return other

    def _decode(self, streams: Mapping[Key, Iterator[Window]], is_last: bool) -> Iterator[tuple[Key, torch.Tensor]]:
        for windows in rounds(streams):
            decoded: dict[Key, list[tuple[_Run, torch.Tensor]]] = {key: [] for key in windows}
            for next_runs in rounds({key: self.streams[key].runs(window) for key, window in windows.items()}):
                for key, audio in self._audio(next_runs, is_last).items():
                    decoded[key].append((next_runs[key], audio))
            for key, window in windows.items():
                yield key, self.streams[key].join(window, decoded[key])
        if is_last:
            for key in streams:
                del self.streams[key]
                self._states.drop(key)

    def _audio(self, next_runs: Mapping[Key, "_Run"], is_last: bool) -> dict[Key, torch.Tensor]:
        """The backbone's `(batch, samples)` for each run."""
        backbone = self.windowing.backbone
        config = self.windowing.config
        latents = self._latents(next_runs)
        for key, run in next_runs.items():
            if run.follows_silence:
                self._states.drop(key)

        def can_pad(run: _Run) -> bool:
            """A run that is not all of its stream needs the state, or its place in the noise, if there is any."""
            is_whole_stream = is_last and run.first_frame == 0 and run.frames.shape[-1] < self.windowing.longest
            return is_whole_stream or not (backbone.has_state or backbone.has_texture)

        found: dict[Key, torch.Tensor] = {}
        for keys in of_like_length({key: latents[key].shape[1] for key, run in next_runs.items() if can_pad(run)}):
            clips = backbone.decode_batch([latents[key][0] for key in keys], config.texture)
            found.update((key, clip[None]) for key, clip in zip(keys, clips, strict=True))
        rest = [key for key in next_runs if key not in found]
        for keys in grouped(rest, lambda key: backbone.has_texture and next_runs[key].first_frame):
            step = functools.partial(self._decode_window, next_runs[keys[0]].first_frame)
            found |= self._states.run(step, {key: latents[key] for key in keys})
        return {key: config.geometry.check_audio(audio, latents[key]).float() for key, audio in found.items()}

    def _decode_window(self, first_frame: int, latents: torch.Tensor, state: StreamingState) -> torch.Tensor:
        return self.windowing.backbone.decode_window(latents, state, self.windowing.config.texture, first_frame)

    def _latents(self, next_runs: Mapping[Key, "_Run"]) -> dict[Key, torch.Tensor]:
        """`(batch, frames, latent_size)` for each. Streams that have the same layers look up their codes together."""
        quantizer = self.windowing.backbone.quantizer
        found: dict[Key, torch.Tensor] = {}
        for keys in grouped(next_runs, lambda key: next_runs[key].frames.shape[1]):
            pieces = [next_runs[key].frames for key in keys]
            frames = to_device(torch.cat(pieces, -1), self.windowing.device)
            latents = frames.mT if frames.is_floating_point() else torch.stack(list(map(quantizer.decode, frames)))
            found.update(zip(keys, latents.split([piece.shape[-1] for piece in pieces], 1), strict=True))
        return found


class _Run(NamedTuple):
    """Frames with no silence among them, from the `start` of their window on."""

    frames: torch.Tensor
    start: int
    first_frame: int
    follows_silence: bool
    precedes_silence: bool


class _Stream:
    """One stream on its way from the backbone."""

    def __init__(self, windowing: Windowing, first_frame: int, lead: int, is_eager: bool) -> None:
        self.windowing = windowing
        self.frame = first_frame + lead
        self.lead = lead
        # One frame on either side shows where silence begins and ends. Streaming does not wait for that.
        before = max(windowing.context, 1)
        after = windowing.look_ahead if windowing.chunk_frames else max(windowing.look_ahead, 1)
        self.chunker = Chunker(windowing.longest, before, after, is_eager, start=lead)
        self.crossfade = Crossfade(windowing.config.hop_length)
        # Those of the frames that are yet to be given out, after that of the last one that was.
        self.scales = torch.zeros(1)

    def copy(self) -> "_Stream":
        """No tensor is changed in place, so shallow copies will do."""
        other = copy.copy(self)
        other.chunker = copy.copy(self.chunker)
        other.crossfade = copy.copy(self.crossfade)
        return other

    def windows(self, frames: torch.Tensor | None, scales: torch.Tensor | None, is_last: bool) -> Iterator[Window]:
        """Those that these frames complete, or if the stream ends with them, all that are left."""
        if frames is not None:
            self.scales = torch.cat([self.scales, torch.ones(frames.shape[-1]) if scales is None else scales.cpu()])
        return self.chunker.feed(frames, is_last)

    def runs(self, window: Window) -> Iterator[_Run]:
        """What the backbone must decode of a window."""
        frames, start, stop = window
        context = self.windowing.context
        length = frames.shape[-1]
        self.windowing.check_length(stop - start)
        is_coded = np.ones(length, bool) if frames.is_floating_point() else (frames[0, 0] != NO_CODE).cpu().numpy()
        for run_start, run_stop in runs(is_coded):
            first = max(run_start, start - max(context, self.lead))
            last = min(run_stop, stop + context)
            if first < last and is_coded[first]:
                follows_silence = 0 < run_start == first
                precedes_silence = last == run_stop < length
                first_frame = self.frame - start + first
                yield _Run(frames[..., first:last], first, first_frame, follows_silence, precedes_silence)

    def join(self, window: Window, decoded: Iterable[tuple[_Run, torch.Tensor]]) -> torch.Tensor:
        """The window's audio, from that of its runs."""
        frames, start, stop = window
        hop = self.windowing.config.hop_length
        seen = min(stop + self.windowing.context, frames.shape[-1])
        audio = torch.zeros(len(frames), seen * hop, device=self.windowing.device)
        for run, own in decoded:
            faded = fade_ends(own, hop // 2 * run.follows_silence, hop // 2 * run.precedes_silence)
            audio[:, run.start * hop : run.start * hop + own.shape[1]] = faded
        self.frame += stop - start
        return self._without_gain(self.crossfade.join(Window(audio, start * hop, stop * hop)), stop - start)

    def _without_gain(self, audio: torch.Tensor, num_frames: int) -> torch.Tensor:
        """The audio of the next frames, at the level that it had before `normalize`."""
        scales = self.scales[self.lead :][: 1 + num_frames]
        self.scales = self.scales[self.lead + num_frames :]
        self.lead = 0
        if ((scales == 1) | (scales == 0)).all():
            return audio
        hop = self.windowing.config.hop_length
        return audio * envelope(to_device(scales[None], audio.device), hop)[:, hop:]
