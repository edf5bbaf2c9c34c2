"""The files that ship inside the package."""

from pathlib import Path

_CHECKPOINTS = Path(__file__).parent / "checkpoints"

DEFAULT_CODEC = "lace-mini"
DEFAULT_TTS = "lace-mini-tts"
MINI_CODEC = str(_CHECKPOINTS / DEFAULT_CODEC)
MINI_TTS = str(_CHECKPOINTS / DEFAULT_TTS)
# .lace files name these. Their decoders and codebooks never change: a better codec takes a new name.
BUNDLED_CODECS = {DEFAULT_CODEC: MINI_CODEC}
BUNDLED_MODELS = {**BUNDLED_CODECS, DEFAULT_TTS: MINI_TTS}
DEMO_CLIP = Path(__file__).parent / "assets" / "demo.flac"
