"""The files that ship inside the package."""

from pathlib import Path

_CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
_ASSETS = Path(__file__).parents[1] / "assets"

DEFAULT_CODEC = "lace-small"
DEFAULT_TTS = "lace-mini-tts"
MINI_CODEC = str(_CHECKPOINTS / "lace-mini")
SMALL_CODEC = str(_CHECKPOINTS / "lace-small")
MINI_TTS = str(_CHECKPOINTS / DEFAULT_TTS)
# .lace files name these. Their decoders and codebooks never change: a better codec takes a new name.
BUNDLED_CODECS = {"lace-mini": MINI_CODEC, "lace-small": SMALL_CODEC}
BUNDLED_MODELS = {**BUNDLED_CODECS, DEFAULT_TTS: MINI_TTS}
DEMO_CLIP = _ASSETS / "demo.flac"
MINI_VOICES = {"ljspeech": DEMO_CLIP, "john": _ASSETS / "john.flac"}
"""A synthetic reference clip for each voice of the bundled TTS model."""
