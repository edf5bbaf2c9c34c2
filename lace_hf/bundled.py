"""The files that ship inside the package."""

from pathlib import Path

_CHECKPOINTS = Path(__file__).parent / "checkpoints"

DEFAULT_CODEC = "lace-mini"
MINI_CODEC = str(_CHECKPOINTS / DEFAULT_CODEC)
BUNDLED_CODECS = {DEFAULT_CODEC: MINI_CODEC}
DEMO_CLIP = Path(__file__).parent / "assets" / "demo.flac"
