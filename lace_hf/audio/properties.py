"""What a recording has beside its samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]


@dataclass(frozen=True)
class AudioProperties:
    """What the reader finds and the writer keeps.

    Attributes:
        layout: FFmpeg's names of the channels, such as `"FL+FR+FC"`. Empty if the file does not say.
        depth: `"16"`, `"24"` or `"32"` bits, or `"float"`. Lossy and 8-bit audio count as 16.
        tags: Such as `title` and `artist`, by FFmpeg's names in lower case.
    """

    sampling_rate: int
    channels: int = 1
    layout: str = ""
    depth: str = "16"
    tags: Mapping[str, str] = field(default_factory=dict)
