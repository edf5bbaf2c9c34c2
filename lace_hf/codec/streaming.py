"""Streaming: coding audio as it arrives, for one stream or for many that share each pass."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..audio.samples import check_peak
from ..devices import to_device
from ..quantization.options import Options, check_count
from ..quantization.quantizer import split_items
from ..quantization.segments import expand
from .stream_batches import Key, Value
from .stream_decoder import Piece, StreamDecoder
from .stream_encoder import StreamEncoder
from .tokens import LaceTokens, check_scales, check_tokens, to_batch
from .windows import Windowing

_MOST_STREAMS = 2**20
# The key of the stream in a coder that has only one.
_ONLY = object()


class _Streams:
    """Up to `max_streams` open streams, by their keys. It is a container of those keys."""

    _coder: StreamEncoder | StreamDecoder

    def __init__(self, max_streams: int) -> None:
        check_count("max_streams", max_streams, _MOST_STREAMS)
        self.max_streams = max_streams

    def __len__(self) -> int:
        return len(self._coder.streams)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._coder.streams))

    def __contains__(self, key: Hashable) -> bool:
        return key in self._coder.streams

    def _checked(self, pieces: Mapping[Key, Any], check: Callable[[Key, Any], Value]) -> dict[Key, Value]:
        """What `check` makes of each stream's piece, unless it refuses one or there is no room."""
        if not isinstance(pieces, Mapping) or isinstance(pieces, LaceTokens):
            raise ValueError(f'push takes a dict by stream, such as {{"call-7": ...}}, not {type(pieces).__name__}.')
        if (wanted := len(pieces.keys() | self._coder.streams.keys())) > self.max_streams:
            raise ValueError(
                f"This push would make {wanted} open streams, and max_streams is {self.max_streams}. "
                "Call flush(key) for each stream that has ended."
            )
        checked = {}
        for key, piece in pieces.items():
            try:
                checked[key] = check(key, piece)
            except ValueError as error:
                raise ValueError(error if key is _ONLY else f"Stream {key!r}: {error}") from None
        return checked


class LiveEncoders(_Streams):
    """Turns several streams of audio into tokens, chunk by chunk. `LaceCodecModel.live_encoders` makes it.

    Attributes:
        chunk_seconds: The length of a chunk, in whole frames.
        delay_seconds: The longest that a sample waits for its tokens, apart from the time to compute them.
    """

    _coder: StreamEncoder

    def __init__(self, windowing: Windowing, options: Options, max_streams: int) -> None:
        super().__init__(max_streams)
        frame_rate = windowing.config.frame_rate
        self.chunk_seconds = windowing.chunk_frames / frame_rate
        self.delay_seconds = (windowing.chunk_frames + windowing.look_ahead) / frame_rate
        self.options = options
        self._coder = StreamEncoder(windowing, options)

    def push(self, samples: Mapping[Key, torch.Tensor | np.ndarray]) -> dict[Key, list[LaceTokens]]:
        """Take `(samples,)` floats of any length for some streams. Return the tokens of each chunk that they complete.

        A new key opens a stream, and a stream that is left out pauses. After an error, every stream is as it was.
        """
        return self._encode(self._checked(samples, lambda _, piece: own_samples(piece)), is_last=False)

    def flush(self, key: Hashable) -> list[LaceTokens]:
        """End a stream and free its place. Return the tokens of what is left, which is nothing if it is not open."""
        return self._encode({key: None}, is_last=True)[key]

    def _encode(self, pieces: Mapping[Key, torch.Tensor | None], is_last: bool) -> dict[Key, list[LaceTokens]]:
        encoder = self._coder.copy(pieces)
        device = self._coder.windowing.device
        chunks: dict[Key, list[LaceTokens]] = {key: [] for key in pieces}
        for key, (num_samples, _, layers, scales, is_held) in encoder.feed(pieces, is_last):
            tokens = to_batch(split_items(layers), [num_samples], self.options, [scales])
            tokens.is_held = is_held
            chunks[key].append(to_device(tokens, device))
        self._coder = encoder
        return chunks


def own_samples(samples: Any) -> torch.Tensor:
    """A float32 copy on the host, as sound cards fill the same buffer again."""
    chunk = torch.from_numpy(samples.copy()) if isinstance(samples, np.ndarray) else samples
    if not isinstance(chunk, torch.Tensor) or chunk.ndim != 1 or not chunk.is_floating_point():
        found = f"{chunk.dtype} of shape {tuple(chunk.shape)}" if isinstance(chunk, torch.Tensor) else type(chunk)
        raise ValueError(f"push takes mono floats of shape (samples,) with full scale at 1, not {found}.")
    own = chunk.detach().to("cpu", torch.float32, copy=True)
    # A sample that overflows the encoder must be refused by the push that brings it, or it would block later ones.
    if not math.isfinite(peak := float(own.abs().max()) if len(own) else 0):
        raise ValueError("The audio holds NaN or infinite samples.")
    check_peak(peak, "The audio")
    return own


class _Chunk(NamedTuple):
    """`(1, layers, frames)` codes and their `(frames,)` scales. Of their `(samples,)`, the last few may be padding."""

    codes: torch.Tensor
    scales: torch.Tensor | None
    is_audio: torch.Tensor


class _Held(NamedTuple):
    """A stream's number of layers, and `is_audio` of the samples that it has not given out yet."""

    layers: int
    is_audio: torch.Tensor


class LiveDecoders(_Streams):
    """Turns several streams of tokens into audio. `LaceCodecModel.live_decoders` makes it.

    Attributes:
        delay_seconds: The audio that it holds back until later tokens have come.
    """

    _coder: StreamDecoder

    def __init__(self, windowing: Windowing, max_streams: int) -> None:
        super().__init__(max_streams)
        self.delay_seconds = windowing.look_ahead / windowing.config.frame_rate
        self._coder = StreamDecoder(windowing, is_eager=True)
        self._held = dict[Any, _Held]()

    def push(self, tokens: Mapping[Key, LaceTokens]) -> dict[Key, torch.Tensor]:
        """Take the tokens of any number of frames for some streams. Return each one's `(samples,)` that are ready.

        Each stream's tokens are a batch of one. A new key opens a stream, and a stream that is left out pauses. After
        an error, every stream is as it was.
        """
        chunks = self._checked(tokens, self._chunk)
        audio = self._decode({key: (chunk.codes, chunk.scales) for key, chunk in chunks.items()}, is_last=False)
        for key, (codes, _, is_audio) in chunks.items():
            earlier = [self._held[key].is_audio] if key in self._held else []
            is_audio = torch.cat([*earlier, is_audio])
            count = len(audio[key])
            audio[key] = _unpadded(audio[key], is_audio[:count])
            self._held[key] = _Held(codes.shape[1], is_audio[count:])
        return audio

    def flush(self, key: Hashable) -> torch.Tensor:
        """End a stream and free its place. Return the `(samples,)` that were held back, or none if it is not open."""
        audio = self._decode({key: (None, None)}, is_last=True)[key]
        return _unpadded(audio, self._held.pop(key).is_audio) if key in self._held else audio

    def _chunk(self, key: Hashable, tokens: Any) -> _Chunk:
        if not isinstance(tokens, LaceTokens):
            hint = "Push the chunks one by one" if isinstance(tokens, list) else "Wrap plain codes with from_codes"
            raise ValueError(f"push takes one LaceTokens, not {type(tokens).__name__}. {hint}.")
        config = self._coder.windowing.config
        tokens = tokens.to("cpu")
        check_tokens(tokens.audio_codes, tokens.durations)
        batch, layers, _ = tokens.audio_codes.shape
        if batch != 1:
            raise ValueError(f"A stream's tokens are a batch of one, not {batch}. For several, use live_decoders.")
        if key in self._held and layers != (before := self._held[key].layers):
            raise ValueError(f"These tokens have {layers} layers, but the stream so far had {before}.")
        codes = expand(tokens.audio_codes.long(), tokens.durations.long())
        hop = config.hop_length
        config.check_codes(codes[0])
        frames = codes.shape[-1]
        padding = 0 if tokens.audio_lengths is None else frames * hop - int(tokens.audio_lengths[0])
        if not 0 <= padding < hop:
            raise ValueError(f"audio_lengths do not fit {frames} frames of this model's {hop} samples.")
        scales = None if tokens.audio_scales is None else check_scales(tokens.audio_scales, [frames])[0]
        return _Chunk(codes, scales, torch.arange(frames * hop) < frames * hop - padding)

    @torch.no_grad()
    def _decode(self, pieces: Mapping[Key, Piece], is_last: bool) -> dict[Key, torch.Tensor]:
        decoder = self._coder.copy(pieces)
        parts = {key: [torch.zeros(0, device=decoder.windowing.device)] for key in pieces}
        for key, audio in decoder.feed(pieces, is_last):
            parts[key].append(audio[0])
        self._coder = decoder
        return {key: torch.cat(own) for key, own in parts.items()}


def _unpadded(audio: torch.Tensor, is_audio: torch.Tensor) -> torch.Tensor:
    return audio if is_audio.all() else audio[is_audio]


class LiveEncoder:
    """`LiveEncoders` for one stream, which needs no key. `LaceCodecModel.live_encoder` makes it."""

    def __init__(self, encoders: LiveEncoders) -> None:
        self.chunk_seconds = encoders.chunk_seconds
        self.delay_seconds = encoders.delay_seconds
        self.options = encoders.options
        self._encoders = encoders
        self._is_flushed = False

    def push(self, samples: torch.Tensor | np.ndarray) -> list[LaceTokens]:
        """Take `(samples,)` floats of any length, and return the tokens of each chunk that they complete.

        Samples that are refused leave the encoder as it was.
        """
        self._check_open()
        return self._encoders.push({_ONLY: samples})[_ONLY]

    def flush(self) -> list[LaceTokens]:
        """End the stream, and return the tokens of what is left."""
        self._check_open()
        tokens = self._encoders.flush(_ONLY)
        self._is_flushed = True
        return tokens

    def _check_open(self) -> None:
        if self._is_flushed:
            raise ValueError("This encoder was flushed. For more audio, call codec.live_encoder() again.")


class LiveDecoder:
    """`LiveDecoders` for one stream, which needs no key. `LaceCodecModel.live_decoder` makes it."""

    def __init__(self, decoders: LiveDecoders) -> None:
        self.delay_seconds = decoders.delay_seconds
        self._decoders = decoders
        self._is_flushed = False

    def push(self, tokens: LaceTokens) -> torch.Tensor:
        """Take the tokens of any number of frames, as a batch of one. Return the `(samples,)` that are ready."""
        self._check_open()
        return self._decoders.push({_ONLY: tokens})[_ONLY]

    def flush(self) -> torch.Tensor:
        """End the stream, and return the `(samples,)` that were held back."""
        self._check_open()
        self._is_flushed = True
        return self._decoders.flush(_ONLY)

    def _check_open(self) -> None:
        if self._is_flushed:
            raise ValueError("This decoder was flushed. For more tokens, call codec.live_decoder() again.")
