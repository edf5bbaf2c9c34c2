"""A model's card, from its config, its training record and results that were measured on it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..quantization.options import Options
from ..utils import escape
from .bundled import BUNDLED_MODELS
from .credits import DATASET, NOTE, VOICE, credits_of

CREDITS_FILE = "CREDITS.md"
TEXTS = Path(__file__).parent / "cards"
_CONSTANTS = {
    "lace-mini": "MINI_CODEC",
    "lace-small": "SMALL_CODEC",
    "lace-mini-tts": "MINI_TTS",
    "lace-small-tts": "SMALL_TTS",
}
_CREDIT_HEADING = "## Credit and licence"
_MEASURED = "Measured on this checkpoint"
_HISTORY = re.compile(
    r"^.*(?:It was trained for \d|Its last training run had|It has no record of training).*$", re.MULTILINE
)
_IN_A_BLANK_CARD = "This model card has been automatically generated."


class Measured(NamedTuple):
    """Results as a Markdown table, and as the entries of the Hub's `model-index`."""

    table: str
    entries: list[EvalResult]


def write_card(
    model_config: Any, name: str, training: Mapping[str, Any] | None, measured: Measured | None = None, notes: str = ""
) -> ModelCard:
    """The card.

    Args:
        model_config: That of a codec or a TTS model.
        name: Where the model will be on the Hub, or its bundled name.
        training: The `training.json` of the checkpoint, if it has one.
        notes: Markdown to end with, such as the credit for the training data.
    """
    config = codec_config_of(model_config)
    on_hub = "/" in name
    title = name.rpartition("/")[2]
    # Only a TTS model has these.
    voice = getattr(model_config, "base_voice", None)
    decoder = getattr(model_config, "base_decoder", None)
    decoder_license = getattr(model_config, "decoder_license", None)
    decoder_terms = getattr(model_config, "decoder_license_terms", None)

    codecs = credits_of(config)
    voices = _distinct(voice, *credits_of(config, VOICE))
    datasets = credits_of(config, DATASET)
    own_notes = _own_notes([*codecs, *voices], config.backbone_type)
    # A bundled model credits itself when it is loaded, but it is not its own ancestor.
    codecs = [each for each in codecs if each != name]
    voices = [each for each in voices if each != name]
    # The notes of earlier publishers may be a stranger's, so they are shown as text.
    inherited = [escape(each) + "\n" for each in credits_of(config, NOTE) if each != notes.strip()]
    parent = (voices or codecs)[-1:]
    bases = [each for each in (*parent, decoder) if each and each not in BUNDLED_MODELS]
    licenses = _distinct(config.license or "unknown", decoder_license)
    # The metadata has room for one licence that the Hub does not know. The text names both.
    terms = (config.license_terms if config.license == "other" else decoder_terms) or {}
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag=task_of(model_config),
        tags=["lace", "audio-codec", "speech", "arxiv:2609.17509"],
        license=_one_or_all(licenses),
        license_name=terms.get("license_name"),
        license_link=terms.get("license_link"),
        base_model=_one_or_all(bases),
        datasets=datasets or None,
        model_name=title if measured else None,
        eval_results=measured.entries if measured and measured.entries else None,
    )
    parts = ("codec.md" if config is model_config else "tts.md", "credit.md")
    texts = {
        "name": title,
        "language": getattr(model_config, "language", ""),
        "setting": describe_options(config.options()),
        "base": "".join(codecs[-1:]),
        "base_voice": "".join(voices[-1:]),
        "ancestors": ", ".join(each for each in (*codecs[:-1], *voices[:-1]) if each not in BUNDLED_MODELS),
        "base_decoder": decoder,
        "licence": _describe_license(config.license, config.license_terms),
        "decoder_licence": _describe_license(decoder_license, decoder_terms),
        "trained_on": (training or {}).get("dataset"),
        "datasets": ", ".join(datasets),
    }
    return ModelCard.from_template(
        data,
        template_str="".join((TEXTS / "templates" / part).read_text(encoding="utf-8") for part in parts) + "\n",
        location=json.dumps(name) if on_hub else f"lace_hf.{_CONSTANTS[name]}",
        on_hub=on_hub,
        config=config,
        tts=model_config,
        steps=int((training or {}).get("steps", 0)),
        table=measured.table if measured else "",
        notes="\n".join([*own_notes, *inherited, notes]).strip(),
        **{key: escape(text or "") for key, text in texts.items()},
    )


def credit_text(model_config: Any) -> str:
    """The last section of the model's card, which has the licence and every credit, as Markdown."""
    return _credit_section(write_card(model_config, "any/name", None))


def write_credits(model_config: Any, folder: str | os.PathLike[str]) -> None:
    """Write `credit_text` to a file of its own in the model's folder."""
    Path(folder, CREDITS_FILE).write_text(credit_text(model_config) + "\n", encoding="utf-8")


def extend_card(existing: ModelCard, new: ModelCard) -> ModelCard:
    """A card that someone may have edited, with the metadata and the paragraphs of credit that only `new` has.

    What it said of the training and the results was about the weights that are being replaced.
    """
    for key in ("license", "license_name"):
        old = existing.data.get(key)
        own = new.data.get(key)
        if old not in (None, "unknown", own) and own not in (None, "unknown"):
            raise ValueError(
                f"The repository's card has the licence {old}, and these weights have {own}. Correct the card on the "
                "Hub, or the licence in the codec's config. `lace publish --force` replaces the card."
            )
    if _IN_A_BLANK_CARD in existing.text or not existing.text.strip():
        existing.text = new.text
    if _MEASURED in existing.text:
        existing.data["eval_results"] = None
    history = _HISTORY.findall(new.text)[0]
    existing.text = _HISTORY.sub(lambda _: history, existing.text).replace(_MEASURED, "Measured on an earlier upload")
    credit = _credit_section(new).split("\n\n")
    if missing := [paragraph for paragraph in credit if paragraph not in existing.text]:
        existing.text = "\n\n".join([existing.text.rstrip(), *missing]) + "\n"
    for key, value in new.data.to_dict().items():
        if existing.data.get(key) in (None, [], "unknown"):
            existing.data[key] = value
    return existing


def codec_config_of(model_config: Any) -> Any:
    """The config itself, or that of the codec in a TTS model. It has the licence and the credits."""
    return getattr(model_config, "codec_config", model_config)


def task_of(model_config: Any) -> str:
    """The model's task, as the Hub names it."""
    return "audio-to-audio" if codec_config_of(model_config) is model_config else "text-to-speech"


def describe_options(options: Options) -> str:
    """Such as "joint, 24 layers at rate 0.4"."""
    low = min(options.rates, default=0)
    high = max(options.rates, default=0)
    beam = f", beam of {options.beam_size}" if options.beam_size > 1 else ""
    if options.bandwidth is not None:
        amount = f"{options.bandwidth:g} kbps"
    elif options.threshold is not None:
        amount = f"threshold {options.threshold:.3g}"
    elif low == 1:
        return f"plain RVQ, {options.num_quantizers} layers{beam}"
    else:
        amount = f"rate {low:.3g}" if low == high else f"rates {low:.3g} to {high:.3g}"
    shared = "" if options.layerwise else ", shared segments"
    anchor = "" if options.anchor_layer == "all" else f", anchor {options.anchor_layer}"
    return f"{options.segmenter}, {options.num_quantizers} layers at {amount}{shared}{anchor}{beam}"


def _credit_section(card: ModelCard) -> str:
    return card.text[card.text.index(_CREDIT_HEADING) :].strip()


def _describe_license(identifier: str | None, terms: Mapping[str, str] | None) -> str | None:
    if identifier != "other" or not terms:
        return identifier
    name = terms.get("license_name", identifier)
    return f"{name} ({terms['license_link']})" if "license_link" in terms else name


def _own_notes(credits: list[str], backbone_type: str) -> list[str]:
    """The credit for a bundled model's training data, or for Mimi, passes to the models that are made from it."""
    # lace-small grew from lace-mini, on the same speech, and lace-small-tts from lace-mini-tts.
    if "lace-small" in credits:
        credits = [*credits, "lace-mini"]
    if "lace-small-tts" in credits:
        credits = [*credits, "lace-mini-tts"]
    names = [name for name in BUNDLED_MODELS if name in credits]
    if backbone_type == "mimi":
        names.append("mimi")
    return [(TEXTS / "notes" / f"{name}.md").read_text(encoding="utf-8") for name in names]


def _distinct(*names: str | None) -> list[str]:
    return list(dict.fromkeys(name for name in names if name))


def _one_or_all(names: list[str]) -> Any:
    return names[0] if len(names) == 1 else names or None
