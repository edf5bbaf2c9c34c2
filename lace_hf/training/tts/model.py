"""What a TTS run starts from: a new or a saved model, and the rows of tokens that fit it."""

from dataclasses import asdict
from typing import Any

import datasets
from tqdm.auto import tqdm

from ...codec.loading import load_codec
from ...codec.modeling_lace_codec import LaceCodecModel
from ...data.batches import ClipCoder
from ...data.speech import hub_id_of, load_speech
from ...data.token_sets import read_tokens
from ...data.unreadable import warn_skipped
from ...hub.bundled import BUNDLED_TTS
from ...quantization.options import Options
from ...quantization.resolution import from_record
from ...tts.configuration_lace_tts import DECODER_FIELDS
from ...tts.loading import load_tts
from ...tts.modeling_lace_tts import LaceTTSForCausalLM
from ...tts.sampling import generation_config_for
from ...utils import check_names
from ..record import Revisions, last_model
from .recipe import TTSRecipe

# The fields of a config that no weight depends on.
_MAY_CHANGE = (
    "dropout",
    "text_dropout",
    "max_phonemes",
    "duration_loss_weight",
    "focal_gamma",
    "layer_loss_decay",
    "reference_level",
)


def start_of(
    recipe: TTSRecipe, revisions: Revisions, limit: int | None = None
) -> tuple[LaceTTSForCausalLM, datasets.Dataset, str | None]:
    """The model, its rows of tokens (with `audio`, given `data.source`), and the Hub id of their speech if any.

    With a `limit`, there are no more rows than that.
    """
    data = recipe.data
    rows, record = read_tokens(data.tokens) if data.tokens else (None, None)
    model = _saved_model(recipe, recipe.model) if recipe.model else _new_model(recipe, record, revisions)
    if model.sampling().is_guided and not model.config.text_dropout:
        raise ValueError(
            "generation.guidance_scale needs a model that learns without its text too. Set config.text_dropout."
        )
    # The checkpoint's weights would put its own codec in place of the one that made the tokens.
    last = last_model(recipe.output_dir)
    if last and model.codec.fingerprint() not in load_tts(last).codec.fingerprints():
        raise ValueError(
            f"{recipe.output_dir} holds a run with another codec. "
            "Restore the codec and its tokens to resume it, or choose another output_dir."
        )
    if record is not None:
        check_fit(record, model, str(data.tokens))
    options = model.codec.config.options()
    _check_token_options(recipe.token_options, options)
    if data.source is not None:
        clips = load_speech(revisions.speech(data.source), data.split, data.columns)
        if rows is None:
            rows = _tokenized(_first(clips, limit), model.codec, options)
        rows = _with_audio(rows, clips)
    hub_id = record["data"]["hub_id"] if record else hub_id_of(str(data.source))
    return model, _first(rows, limit), hub_id


def check_fit(record: dict[str, Any], model: LaceTTSForCausalLM, folder: str) -> None:
    """Raise unless a token set is aligned, and has the model's codec and options."""
    if record["channels"] > 1:
        raise ValueError(f"The tokens in {folder} have {record['channels']} channels, and a TTS model speaks on one.")
    if not record["aligned"]:
        raise ValueError(f"The tokens in {folder} are not aligned. Run `lace tokenize` without --no-align.")
    if record["fingerprint"] not in model.codec.fingerprints():
        raise ValueError(f"The tokens in {folder} were made with another codec: their fingerprints differ.")
    own = asdict(model.codec.config.options())
    theirs = asdict(from_record(record["options"]))
    if differing := [f"{name}={value}" for name, value in own.items() if theirs[name] != value]:
        raise ValueError(
            f"The tokens in {folder} were made with other options. The model's have {', '.join(differing)}."
        )


def _saved_model(recipe: TTSRecipe, name: str) -> LaceTTSForCausalLM:
    if recipe.codec is not None:
        raise ValueError("A saved model has its own codec. Give model or codec, not both.")
    model = load_tts(name, **{field: value for field, value in recipe.config.items() if field in _MAY_CHANGE})
    if "decoder" in recipe.config:
        raise ValueError("A saved model has its own decoder. Give model or config.decoder, not both.")
    check_names(recipe.config, [*model.config.to_dict(), *DECODER_FIELDS], "config field")
    if changed := [field for field, value in recipe.config.items() if getattr(model.config, field) != value]:
        raise ValueError(f"config.{changed[0]} changes the architecture of model. To train anew, set model=null.")
    model.config.base_voice = _bundled_name(name) or model.config.base_voice
    model.generation_config = generation_config_for(**asdict(model.sampling(**recipe.generation)))
    return model


def _new_model(recipe: TTSRecipe, record: dict[str, Any] | None, revisions: Revisions) -> LaceTTSForCausalLM:
    """On the codec that made the tokens, with their options as its defaults."""
    if record is None:
        raise ValueError("A new model needs data.tokens=FOLDER of `lace tokenize`. To fine-tune one, give model=.")
    name = recipe.codec or record["codec"]
    if not name:
        raise ValueError(f"The tokens in {recipe.data.tokens} were made with a local codec. Name it with codec=FOLDER.")
    codec = load_codec(name)
    if record["fingerprint"] in codec.fingerprints():
        base_model = codec.origin.partition("@")[0] or codec.config.base_model
        codec.config.update({**record["options"], "base_model": base_model})
    fields = {name: value for name, value in recipe.config.items() if value is not None}
    if "decoder" in fields:
        fields["decoder"] = revisions.model(fields["decoder"])
    model = LaceTTSForCausalLM.from_codec(codec, **fields)
    model.generation_config = generation_config_for(**recipe.generation)
    if recipe.grow_from:
        _copy_weights(recipe.grow_from, model)
    return model


def _copy_weights(name: str, model: LaceTTSForCausalLM) -> None:
    """All that fit, but for the codec's: its decoder may have been tuned to that model's voices."""
    smaller = load_tts(name)
    if model.codec.fingerprint() not in smaller.codec.fingerprints():
        raise ValueError(f"grow_from={name} speaks in the tokens of another codec.")
    shapes = {key: weight.shape for key, weight in model.state_dict().items() if not key.startswith("codec.")}
    fitting = {key: weight for key, weight in smaller.state_dict().items() if shapes.get(key) == weight.shape}
    model.load_state_dict(fitting, strict=False)
    model.config.base_voice = _bundled_name(name) or smaller.config.base_voice


def _bundled_name(name: str) -> str | None:
    return next((bundled for bundled, folder in BUNDLED_TTS.items() if name in (bundled, folder)), None)


def _check_token_options(wanted: dict[str, Any], options: Options) -> None:
    actual = asdict(options)
    check_names(wanted, actual, "token option")
    for name, value in wanted.items():
        if actual[name] != value:
            raise ValueError(f"This recipe needs tokens with {name}={value}, but these have {actual[name]}.")


def _first(rows: datasets.Dataset, limit: int | None) -> datasets.Dataset:
    return rows.take(limit) if limit and limit < len(rows) else rows


def _tokenized(clips: datasets.Dataset, codec: LaceCodecModel, options: Options) -> datasets.Dataset:
    with tqdm(desc="Tokenizing", total=len(clips), unit="clip", delay=2, leave=False) as progress:
        rows, skipped = ClipCoder(codec, options, align=True, batch_size=1).rows(list(clips), progress)
    for clip_id, detail in skipped:
        warn_skipped(clip_id, detail)
    if not rows:
        raise ValueError("None of the clips in data.source could be read.")
    return datasets.Dataset.from_list(rows)


def _with_audio(rows: datasets.Dataset, clips: datasets.Dataset) -> datasets.Dataset:
    indices = {name: index for index, name in enumerate(clips["id"])}
    if missing := [name for name in rows["id"] if name not in indices]:
        raise ValueError(f"data.source lacks {len(missing):,} clips of data.tokens, such as {missing[0]}.")
    audio = clips.select_columns("audio").select([indices[name] for name in rows["id"]])
    return datasets.concatenate_datasets([rows, audio], axis=1)
