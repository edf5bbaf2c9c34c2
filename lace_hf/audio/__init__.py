"""Reading, writing and resampling audio."""

import lazy_loader

# The commands list audio files before they import FFmpeg or NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"reader": ["read_mono"]})
