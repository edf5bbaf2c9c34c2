"""Published codecs to the config and weights of a `LaceCodecModel`."""

from transformers import PreTrainedModel

from ..hub.source import Source
from .dac import DAC
from .encodec import ENCODEC
from .espnet import ESPNET
from .mimi import MIMI
from .reader import Converted, Reader, UnsupportedCodec
from .xcodec import HIGGS, XCODEC

READERS: dict[str, Reader] = {
    "mimi": MIMI,
    "dac": DAC,
    "encodec": ENCODEC,
    "xcodec": XCODEC,
    "higgs_audio_v2_tokenizer": HIGGS,
    "espnet": ESPNET,
}
"""By the `model_type` in a checkpoint's config.json. ESPnet's have a meta.yaml in its place."""

__all__ = ["READERS", "Converted", "Reader", "convert"]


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
