"""Every rule for what older releases stored, as functions on dicts. The rest of the package knows only today's forms.

The one exception is the layout of .lace version 1, which `format/version1.py` reads.
"""

from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, TypeVar

Stored = Mapping[str, Any]
Tensor = TypeVar("Tensor")

# Options, in configs, token sets and results.

_CONTROLS = ("compression_rate", "threshold", "bandwidth")
# Every record of 0.1 and 0.2 has these, and a call seldom does.
_OPTIONS_OF_0_1 = {
    "compression_rate",
    "threshold",
    "num_quantizers",
    "segmenter",
    "max_duration",
    "anchor_layer",
    "layerwise",
    "density_neighbors",
    "density_penalty",
}
# What each option came to be for a release that did not have it.
_ADDED_IN_0_2 = {"bandwidth": None, "full_rate_layers": 0, "beam_size": 1}
_ADDED_IN_0_3 = {"vbr": False, "normalize": None, "rate_control": None, "nominal_rate": None, "initial_penalty": None}


def upgrade_options(stored: Stored) -> dict[str, Any]:
    """All the options as 0.1 or 0.2 stored them, in today's form. Any other dict comes back as it is."""
    if stored.keys() >= _OPTIONS_OF_0_1 and "rate_control" not in stored:
        return with_one_control({**_ADDED_IN_0_2, **_ADDED_IN_0_3, **stored})
    return dict(stored)


def with_one_control(fields: Stored) -> dict[str, Any]:
    """0.2 held up to three controls. The last of them was in force, and the others said how to meet it."""
    rate, threshold, bandwidth = (fields[name] for name in _CONTROLS)
    is_penalty = threshold is not None and fields["segmenter"] not in ("cosine", "density")
    implied: dict[str, Any] = {}
    if rate is not None and (threshold is not None or bandwidth is not None):
        implied["nominal_rate"] = fmean(rate if isinstance(rate, list | tuple) else [rate])
        rate = None
    if bandwidth is not None:
        implied |= {"rate_control": "search", "initial_penalty": threshold or None} if is_penalty else {}
        threshold = None

    upgraded = {**fields, "compression_rate": rate, "threshold": threshold}
    upgraded |= {name: value for name, value in implied.items() if fields[name] is None}
    # Only a penalty left the first layers unmerged.
    has_penalty = is_penalty if bandwidth is None else upgraded["rate_control"] == "search"
    return upgraded if has_penalty else upgraded | {"full_rate_layers": 0}


def options_as_in_0_2(options: Stored) -> dict[str, Any]:
    """The form in which a model's digests hash its options. Files store those, so it must not change."""
    older = {name: value for name, value in options.items() if name not in _ADDED_IN_0_3}
    if options["nominal_rate"]:
        older["compression_rate"] = options["nominal_rate"]
    if options["initial_penalty"]:
        older["threshold"] = options["initial_penalty"]
    return older


# Models and training checkpoints.


def fingerprints_from_0_1(stored: list[str], of_the_weights: str) -> list[str]:
    """Those that a config of 0.1 has as `fingerprints`, unless the weights have changed since."""
    return stored if of_the_weights in stored else []


def lost_weights(names: Iterable[str], exported: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """On a GPU, 0.1 left most of each LSTM out of a training state. The model that it saved beside that has them."""
    in_model = {name: name.partition(".")[2] for name in names}
    return {name: exported[own] for name, own in in_model.items() if own in exported}


# .lace files.

_LOST_QUIET_SOUND = "may lack quiet sound, which `vbr` could take for a pause in lace-hf 0.3"
# lace-small had 24 `phase_iterations` in 0.2, and so another digest. It gave the same tokens, and audio as good.
_DIGESTS_IN_0_2 = {"7013e366": "b2a4e7d8"}


def file_fault(settings: Stored) -> str | None:
    """What is wrong with the audio of a file that has these settings, if anything."""
    return _LOST_QUIET_SOUND if settings.get("vbr") and "vbr_version" not in settings else None


def decoding_digests(digest: str) -> list[str]:
    """A model's `decoding_digest`, and then any that an older release had for the same model."""
    return [digest, _DIGESTS_IN_0_2[digest]] if digest in _DIGESTS_IN_0_2 else [digest]


def upgrade_file_settings(settings: Stored, encoding_digest: str, decoding_digest: str) -> dict[str, Any]:
    """A file's settings, as the model with these digests writes them today. Before 0.4, it wrote the second."""
    if settings.get("weights") in decoding_digests(decoding_digest):
        return {**settings, "weights": encoding_digest}
    return dict(settings)


# Token sets.

FLAT_IDS_UPGRADE = "`lace tokenize FOLDER --flat` rewrites the ids of a token set that lace-hf 0.2 made."
AUDIO_TOKEN_OF_0_3 = "<|lace_{}|>"


def upgrade_lm_processor(saved: Stored) -> dict[str, Any]:
    """The fields of a saved `LaceLMProcessor`, or a model's note of them. 0.3 had neither chunks nor channels."""
    return {"chunk_seconds": None, "channels": 1, **saved}


def upgrade_token_record(record: Stored) -> dict[str, Any]:
    """A token set's record, with the values that its release meant for the keys that came later."""
    later: dict[str, Any] = {
        "batched": False,
        "max_seconds": None,
        "chunk_seconds": None,
        "channels": 1,
        "columns": {},
        "vocab_size": None,
        "ids_version": 1 if record.get("vocab_size") else None,
        "vbr_version": 1 if record["options"].get("vbr") else None,
    }
    upgraded = {**later, **record}
    if isinstance(count := record["files"], int):  # Before version 3, the files went by their number.
        total = "" if record.get("streamed") else f"-of-{count:05}"
        upgraded["files"] = [f"data/train-{number:05}{total}.parquet" for number in range(count)]
    return {key: value for key, value in upgraded.items() if key not in ("streamed", "file_starts")}


def token_set_fault(record: Stored) -> str | None:
    """Why a token set with this upgraded record cannot go on, if it cannot."""
    return _LOST_QUIET_SOUND if record["vbr_version"] == 1 else None


def is_recorded_as(recorded: Stored, options: Stored) -> bool:
    """Whether a token set's options are these. 0.1 recorded a bitrate as the rate and depth that it stood for."""
    if options["rate_control"] == "fixed" and not options["vbr"] and recorded["bandwidth"] is None:
        rate = {"compression_rate": options["nominal_rate"]}
        options = {**options, **dict.fromkeys(("bandwidth", "rate_control", "nominal_rate")), **rate}
    return recorded == options


def earlier_meanings(overrides: Stored) -> list[tuple[dict[str, Any], bool]]:
    """What a call may have meant to the release that began a token set: options, and whether TTS's defaults apply.

    0.2 had no `vbr`, and until 0.4, only the command had those defaults and `tokenize_corpus` did not.
    """
    calls = [dict(overrides)] if overrides.get("vbr") else [dict(overrides), {**overrides, "vbr": False}]
    return [(call, has_tts_defaults) for has_tts_defaults in (True, False) for call in calls]
