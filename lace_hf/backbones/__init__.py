"""Encoders, codebooks and decoders behind one interface."""

from .base import Backbone, Geometry
from .dac import DacBackbone
from .seanet import SeanetBackbone
from .spectral import SpectralBackbone

BACKBONES: dict[str, type[Backbone]] = {
    "spectral": SpectralBackbone,
    "dac": DacBackbone,
    "seanet": SeanetBackbone,
}

__all__ = ["BACKBONES", "Backbone", "Geometry"]
