"""The options that each job takes when its caller leaves them open.

`codec.encode` takes the model's own, from `config.options`. Files, streams and token sets differ from those as this
file says, and their commands and their functions both come here. Each function gives the one frozen value that
everything below it takes.
"""

import math
from dataclasses import replace

from ..quantization.bitrate import SHORTEST_MERGED_CHUNK, expected_bitrate, longest_in_speech
from ..quantization.holding import can_hold
from ..quantization.options import CONTROL_NAMES, Options, Overrides
from .configuration_lace_codec import LaceCodecConfig

CHUNK_SECONDS = 0.32
_LONGEST_CHUNK_SECONDS = 30
# The durations of a chunk's one merged layer take a few bytes.
_CHUNK_DURATION_BITS = 24

# The paper's best setting for TTS. With no anchor, the union of the layers' boundaries is nearly every frame.
_TTS_RATE = 0.7
_TTS_ANCHOR = 2
# Slower frames, such as Mimi's, are too unlike their neighbours to merge in all layers at once.
_LEAST_MERGING_FRAME_RATE = 25


def file_options(config: LaceCodecConfig, overrides: Overrides, chunk_frames: int = 0) -> Options:
    """For a .lace file, which has `vbr` unless the caller or the model says how much to spend."""
    model_leaves_open = config.vbr is None and config.threshold is None
    if model_leaves_open and not _gives(overrides, *CONTROL_NAMES, "num_quantizers", "vbr"):
        overrides = overrides | {"vbr": True}
    return _options_within_chunks(config, overrides, chunk_frames) if chunk_frames else config.options(**overrides)


def token_set_options(
    config: LaceCodecConfig, overrides: Overrides, for_new_tts: bool, chunk_frames: int = 0
) -> Options:
    """For a token set. One that a new TTS model will learn from has the paper's setting, and any other the model's."""
    if not for_new_tts or config.frame_rate < _LEAST_MERGING_FRAME_RATE:
        return stream_options(config, overrides, chunk_frames)
    if not _gives(overrides, *CONTROL_NAMES) and not overrides.get("vbr"):
        overrides = overrides | {"compression_rate": _TTS_RATE}
    if not _gives(overrides, "anchor_layer") and config.options(**overrides).layerwise:
        overrides = overrides | {"anchor_layer": _TTS_ANCHOR}
    return stream_options(config, overrides, chunk_frames)


def chunk_frames(seconds: float | None, config: LaceCodecConfig) -> int:
    """The whole frames that come nearest to a chunk's length. None, which stands for whole clips, gives 0."""
    if seconds is None:
        return 0
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= _LONGEST_CHUNK_SECONDS:
        raise ValueError(f"chunk_seconds must be above 0 and at most {_LONGEST_CHUNK_SECONDS}, not {seconds!r}.")
    return max(round(seconds * config.frame_rate), 1)


def whole_frames(seconds: float | None, config: LaceCodecConfig) -> float | None:
    """The seconds of `chunk_frames`, so that lengths which give the same chunks are equal."""
    return chunk_frames(seconds, config) / config.frame_rate or None


def stream_options(config: LaceCodecConfig, overrides: Overrides, frames: int) -> Options:
    """For chunks of this many frames, or with 0 for whole clips. If codes are held, the length changes nothing."""
    options = config.options(**overrides)
    return options if can_hold(options) or not frames else _options_within_chunks(config, overrides, frames)


def _options_within_chunks(config: LaceCodecConfig, overrides: Overrides, frames: int) -> Options:
    """For chunks that each pay for a segment in every layer. A rate, a threshold or a depth of the caller's stands.

    Otherwise a bandwidth gets no more layers than it can give their fewest segments. In a short chunk, the bitrate goes
    to plain layers, and only what is left to one that merges.
    """
    options = config.options(**overrides)
    is_fixed = options.bandwidth is None and _gives(overrides, "compression_rate", "num_quantizers")
    if is_fixed or options.threshold is not None or _gives(overrides):
        return options

    sizes = config.sizes
    bitrate = expected_bitrate(options, sizes)
    num_codes = bitrate * frames / sizes.layer_bitrate + 1e-9
    fewest_segments = math.ceil(frames / longest_in_speech(options))
    num_plain = min(int(num_codes / frames), sizes.num_codebooks)
    if frames < SHORTEST_MERGED_CHUNK and num_plain:
        has_room = num_codes - num_plain * frames >= fewest_segments + _CHUNK_DURATION_BITS / sizes.code_bits
        merges_one = has_room and options.layerwise and num_plain < sizes.num_codebooks
        if not (merges_one or options.vbr):
            return options.with_control(compression_rate=1.0, num_quantizers=num_plain)
        return options.with_control(
            bandwidth=bitrate / 1000,
            num_quantizers=num_plain + merges_one,
            rate_control="fixed",
            nominal_rate=1.0,
            vbr=options.vbr,
        )

    if options.bandwidth is None:
        return options
    num_merged = int((num_codes - options.full_rate_layers * frames) / fewest_segments)
    depth = min(max(options.full_rate_layers + num_merged, 1), options.num_quantizers)
    return replace(options, num_quantizers=depth)


def _gives(overrides: Overrides, *names: str) -> bool:
    """Whether the caller has set one of these options, or with the frozen `options`, all of them."""
    return any(overrides.get(name) is not None for name in ("options", *names))
