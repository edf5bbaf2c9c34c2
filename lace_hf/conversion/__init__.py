"""Published codecs to the config and weights of a `LaceCodecModel`."""

from transformers import DacModel, EncodecModel

from .espnet import convert_espnet
from .in_transformers import convert_model, load_model
from .source import SUPPORTED, Converted, Source

__all__ = ["Converted", "Source", "convert"]


def convert(source: Source | DacModel | EncodecModel) -> Converted:
    """Read any supported codec. Any other is refused with the list of those that are."""
    if not isinstance(source, Source):
        return convert_model(source)
    if source.has("config.json"):
        converted = convert_model(load_model(source))
    elif source.has("meta.yaml"):
        converted = convert_espnet(source)
    else:
        raise ValueError(f"{source} has neither a config.json nor ESPnet's meta.yaml. {SUPPORTED}")
    converted.config.update(base_model=source.repo_id, license=source.license())
    return converted
