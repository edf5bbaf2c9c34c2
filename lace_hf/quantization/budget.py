"""The bits that a `bandwidth` allows a stretch of frames, and what its segments take of them in a .lace file."""

from dataclasses import dataclass

import numpy as np

from ..format.bitpacking import bit_width
from ..format.sizes import block_frames, token_bytes
from ..segmentation.plan import Bools
from .bitrate import expected_bitrate
from .options import Options


@dataclass(frozen=True)
class Budget:
    """The budget of one window of one item.

    Attributes:
        first_frame: Where the window starts in its audio, which decides where the file's blocks cut it.
        window_frames: The length of a whole window, or None if there is only one.
    """

    options: Options
    frame_rate: float
    codebook_size: int
    first_frame: int = 0
    window_frames: int | None = None

    @property
    def segment_bits(self) -> int:
        """The paper's cost of a segment. A file mostly takes less."""
        return bit_width(self.codebook_size) + bit_width(self.options.max_duration)

    def allowed(self, num_frames: int) -> float:
        """The bits for a window of this length."""
        # A last window of a few frames cannot do with its share, as each layer needs a segment. The first saves for it.
        savings = self.options.num_quantizers * self.segment_bits + 16
        is_whole = num_frames == self.window_frames
        moved = savings * (-is_whole if self.first_frame == 0 else not is_whole)
        return round(self._bitrate * num_frames / self.frame_rate + moved, 6)

    def spent(self, ends: Bools) -> int:
        """The bits that `(layers, frames)` segment ends take, with their codes."""
        size, options = block_frames(self._bitrate, self.frame_rate), self.options
        blocks = np.split(ends[None], range(size - self.first_frame % size, ends.shape[1], size), -1)
        return 8 * sum(
            token_bytes(each, self.codebook_size, options.max_duration, options.layerwise) for each in blocks
        )

    def excess(self, ends: Bools) -> float:
        """The bits by which `(layers, frames)` segment ends are over the budget, or under it if negative."""
        return self.spent(ends) - self.allowed(ends.shape[1])

    @property
    def _bitrate(self) -> float:
        return expected_bitrate(self.options, self.frame_rate, self.codebook_size)
