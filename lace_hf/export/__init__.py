"""Models as ONNX graphs, traced from the package's own torch code. They need the extra `onnx`."""

from .codec import export_decoder

__all__ = ["export_decoder"]
