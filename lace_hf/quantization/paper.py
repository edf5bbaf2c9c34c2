"""The paper's settings."""

from .options import Overrides

BITRATE = 8640
MAX_DURATION = 4

# The rows of Table I that have a compression model. The rates follow from its frame rates, 22.5 and 27 of 75.
TABLE_1_ROWS: dict[str, Overrides] = {
    segmenter + "+lace" * layerwise: {
        "segmenter": segmenter,
        "layerwise": layerwise,
        "compression_rate": 0.3 if layerwise else 0.36,
    }
    for segmenter in ("dp", "cosine", "density")
    for layerwise in (False, True)
}
