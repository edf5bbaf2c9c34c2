"""The files that ship inside the package."""

from pathlib import Path

_CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
_ASSETS = Path(__file__).parents[1] / "assets"

DEFAULT_CODEC = "lace-small"
MINI_CODEC = str(_CHECKPOINTS / "lace-mini")
SMALL_CODEC = str(_CHECKPOINTS / "lace-small")
MINI_TTS = str(_CHECKPOINTS / "lace-mini-tts")
SMALL_TTS = str(_CHECKPOINTS / "lace-small-tts")
# .lace files name these. Their decoders and codebooks never change: a better codec takes a new name.
BUNDLED_CODECS = {"lace-mini": MINI_CODEC, "lace-small": SMALL_CODEC}
BUNDLED_TTS = {"lace-mini-tts": MINI_TTS, "lace-small-tts": SMALL_TTS}
BUNDLED_MODELS = BUNDLED_CODECS | BUNDLED_TTS
DEMO_CLIP = _ASSETS / "demo.flac"
MINI_VOICES = {"ljspeech": DEMO_CLIP, "john": _ASSETS / "john.flac"}
"""A synthetic reference clip for each voice of lace-mini-tts."""
