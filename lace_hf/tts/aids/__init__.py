"""Additions to the paper's model that let a small one learn quickly. A field of the config turns each on."""

from collections.abc import Callable

from ..codes import CodeLayers, CodeTables
from ..configuration_lace_tts import LaceTTSConfig
from .base import Aid
from .holds import HoldHead
from .tied_codes import TiedCodes
from .tracking import PhonemeTracker

# For each config field, the aid's name in the model and its class. Saved weights depend on the names, and saved
# optimizer states on the order, so a new aid goes last.
AIDS: dict[str, tuple[str, Callable[[LaceTTSConfig], Aid]]] = {
    "hold_token": ("hold_head", HoldHead),
    "track_phonemes": ("tracker", PhonemeTracker),
}


def build_aids(config: LaceTTSConfig) -> dict[str, Aid]:
    """The aids that `config` turns on, by their names in the model."""
    return {name: build(config) for field, (name, build) in AIDS.items() if getattr(config, field)}


def build_code_layers(config: LaceTTSConfig, codeword_dim: int) -> CodeLayers:
    """The paper's tables, or what `config` puts in their place."""
    codec = config.codec_config
    sizes = (codec.options().num_quantizers, codec.codebook_size, config.hidden_size)
    return TiedCodes(*sizes, codeword_dim) if config.tie_codewords else CodeTables(*sizes)
