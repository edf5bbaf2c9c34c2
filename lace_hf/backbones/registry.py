"""Backbones by name, and the converters of published codecs.

A config holds only its backbone's name, so a saved model can choose among installed code but bring none.
"""

import re
from importlib.metadata import entry_points

from transformers import PreTrainedModel

from ..hub.source import Source
from .base import Backbone
from .converter import Converted, Reader, UnsupportedCodec
from .dac import DAC, DacBackbone
from .espnet import ESPNET
from .mimi.backbone import MimiBackbone
from .mimi.converter import MIMI
from .seanet import ENCODEC, SeanetBackbone
from .spectral.backbone import SpectralBackbone
from .xcodec import HIGGS, XCODEC, HiggsBackbone, XcodecBackbone

BACKBONES: dict[str, type[Backbone]] = {
    "spectral": SpectralBackbone,
    "dac": DacBackbone,
    "seanet": SeanetBackbone,
    "mimi": MimiBackbone,
    "xcodec": XcodecBackbone,
    "higgs": HiggsBackbone,
}
BUILT_IN = tuple(BACKBONES)

READERS: dict[str, Reader] = {
    "mimi": MIMI,
    "dac": DAC,
    "encodec": ENCODEC,
    "xcodec": XCODEC,
    "higgs_audio_v2_tokenizer": HIGGS,
    "espnet": ESPNET,
}
"""By the `model_type` in a checkpoint's config.json. ESPnet's have a meta.yaml in its place."""

_ENTRY_POINTS = "lace_hf.backbones"


def register_backbone(name: str, backbone_class: type[Backbone]) -> None:
    """Let configs with this `backbone_type` build a subclass of `Backbone`, for the life of the process.

    An installed package can do so for every process, with an entry point in the group `lace_hf.backbones`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(f"A backbone's name is made of letters, digits, '_', '.' and '-', unlike {name!r}.")
    if name in BUILT_IN:
        raise ValueError(f"{name} is the name of a built-in backbone. Choose another.")
    if not (isinstance(backbone_class, type) and issubclass(backbone_class, Backbone)):
        raise TypeError(f"The backbone {name} must be a subclass of lace_hf.backbones.Backbone: the class itself.")
    if missing := sorted(backbone_class.__abstractmethods__):
        raise TypeError(f"{backbone_class.__name__} must define {', '.join(missing)}.")
    BACKBONES[name] = backbone_class


def find_backbone(name: str) -> type[Backbone]:
    """The class with this name. A package's entry point is imported only once its name is asked for."""
    if name in BACKBONES:
        return BACKBONES[name]
    offered = entry_points(group=_ENTRY_POINTS)
    matches = {entry.value: entry for entry in offered if entry.name == name}
    if not matches:
        known = ", ".join(dict.fromkeys([*BACKBONES, *sorted(offered.names)]))
        raise ValueError(
            f"Unknown backbone_type {name!r}. The known ones are {known}. "
            f"Install the package that provides it, or first call lace_hf.register_backbone({name!r}, ItsClass). "
            f"The commands and scripts need a package with an entry point in {_ENTRY_POINTS}: "
            "see docs/guides/own-codec.md."
        )
    if len(matches) > 1:
        raise ValueError(f"Both {' and '.join(sorted(matches))} are installed as the backbone {name}. Uninstall one.")
    (entry,) = matches.values()
    register_backbone(name, entry.load())
    return BACKBONES[name]


def convert(codec: object) -> Converted:
    """Read a `Source` or a live model. Any that is not supported is refused with the list of those that are."""
    try:
        return _read(codec) if isinstance(codec, Source) else _convert_model(codec)
    except UnsupportedCodec as error:
        supported = "; ".join(reader.description for reader in READERS.values())
        advice = "To wrap any other, see docs/guides/own-codec.md."
        raise ValueError(f"{error} The supported codecs are {supported}. {advice}") from None


def _read(source: Source) -> Converted:
    if source.has("config.json"):
        kind = str(source.settings("config.json").get("model_type"))
    elif source.has("meta.yaml"):
        kind = "espnet"
    elif source.folder and source.has("model/config.json"):
        raise ValueError(f"{source} is a training run or a checkpoint. Its model is {source}/model.")
    elif source.folder and source.has("adapter_config.json"):
        raise ValueError(f"{source} is a peft adapter. Save its model with merge_and_unload().save_pretrained first.")
    elif source.folder and source.has("decoder.onnx"):
        raise ValueError(f"{source} is an exported decoder, which only ONNX Runtime runs. See docs/guides/onnx.md.")
    else:
        raise UnsupportedCodec(f"{source} has neither a config.json nor ESPnet's meta.yaml.")
    if kind == "lace_codec":
        raise ValueError(f"{source} is a LACE codec already. Load it with from_pretrained.")
    if kind not in READERS:
        raise UnsupportedCodec(f"{source} is a {kind!r} model.")
    converted = READERS[kind].read(source)
    converted.config.update(base_model=source.repo_id, license=source.license(), license_terms=source.license_terms())
    return converted


def _convert_model(model: object) -> Converted:
    reader = READERS.get(model.config.model_type) if isinstance(model, PreTrainedModel) else None
    if reader and reader.convert_model:
        return reader.convert_model(model)
    raise UnsupportedCodec(f"Cannot make a LACE codec from a {type(model).__name__}.")
