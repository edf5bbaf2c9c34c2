"""The bits that a bandwidth allows a window, and the bits that its segments take in a file."""

from dataclasses import dataclass

import numpy as np

from ..format.bits import token_bits
from .bitrate import Sizes, duration_bits, expected_bitrate
from .options import MAX_FRAMES, Options
from .segments import Bools

# Bits are counted over spans of this length. At low bitrates they are longer, so that each holds enough bits.
_SPAN_SECONDS = 4.8
_LONGEST_SPAN_SECONDS = 15.0
_LEAST_SPAN_BITS = 12_000


def span_frames(options: Options, sizes: Sizes) -> int:
    """The frames of the spans over which bits are counted. Tokens depend on it, so it must not change."""
    seconds = max(_SPAN_SECONDS, _LEAST_SPAN_BITS / expected_bitrate(options, sizes))
    frames = round(min(seconds, _LONGEST_SPAN_SECONDS) * sizes.frame_rate)
    return min(max(frames, 1), MAX_FRAMES)


@dataclass(frozen=True)
class Budget:
    """That of one window of one item. A window's segments are given as `(layers, frames)` `ends`.

    Attributes:
        first_frame: Where the window starts in its audio, which decides where the spans cut it.
        window_frames: The length of a whole window, or None if there is only one.
        reserved_bits: What the window spends on other things.
        open_span: The ends that the windows before this one have in its first span, if any.
    """

    options: Options
    sizes: Sizes
    first_frame: int = 0
    window_frames: int | None = None
    reserved_bits: int = 0
    open_span: Bools | None = None

    @property
    def segment_bits(self) -> int:
        """The paper's cost of a segment. An entropy coder mostly takes less."""
        return self.sizes.code_bits + duration_bits(self.options)

    def allowed(self, num_frames: int) -> float:
        """The bits for a window of this length."""
        bits = expected_bitrate(self.options, self.sizes) * num_frames / self.sizes.frame_rate
        # A last window of a few frames cannot do with its part, as each layer needs a segment. The first saves for it.
        savings = self.options.num_quantizers * self.segment_bits + 16
        is_whole = num_frames == self.window_frames
        if self.first_frame == 0 and is_whole:
            bits -= savings
        elif self.first_frame > 0 and not is_whole:
            bits += savings
        return round(bits - self.reserved_bits, 6)

    def spent(self, ends: Bools) -> int:
        """The bits that the segments take, with their codes."""
        size = span_frames(self.options, self.sizes)
        spans = np.split(ends, range(size - self.first_frame % size, ends.shape[1], size), 1)
        bits = [self._count_bits(span) for span in spans]
        if self.open_span is not None:
            # The two parts of a span are stored as one. That mostly saves bits, but costs some if they are unlike.
            joined = self._count_bits(np.hstack([self.open_span, spans[0]]))
            bits[0] = max(bits[0], joined - self._count_bits(self.open_span))
        return sum(bits)

    def excess(self, ends: Bools) -> float:
        """The bits by which the segments are over the budget, or under it if negative."""
        return self.spent(ends) - self.allowed(ends.shape[1])

    def left_open(self, ends: Bools) -> Bools | None:
        """The next window's `open_span`, once this one has these segments."""
        frames = (self.first_frame + ends.shape[1]) % span_frames(self.options, self.sizes)
        if not frames:
            return None
        so_far = ends if self.open_span is None else np.hstack([self.open_span, ends])
        return so_far[:, -frames:]

    def _count_bits(self, ends: Bools) -> int:
        return token_bits(self.sizes.codebook_size, self.options.max_duration, self.options.layerwise, ends)
