"""The rules by which options combine. Config fields, keywords, flags and recipes all come through here."""

from collections.abc import Mapping
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np

from ..utils import check_names
from .bitrate import Sizes, expected_bitrate, fit_bandwidth
from .options import (
    BITRATE_NAMES,
    CONTROL_NAMES,
    OPTION_NAMES,
    SIMILARITY_SEGMENTERS,
    Control,
    OptionFields,
    Options,
    Overrides,
    check_count,
    check_rate_control,
)

DEFAULT_RATE = 0.4
# Under `vbr`, these two take the place of a model's own `max_duration` and `full_rate_layers`.
VBR_FIELDS = ("vbr_max_duration", "vbr_full_rate_layers")
_LONGEST_PAUSE_SECONDS, _LONGEST_PAUSE_FRAMES = 2.56, 128

Fields = dict[str, Any]
"""A value for every option and perhaps for the `VBR_FIELDS`, as a config holds them. At most one control is set."""

# Every record of 0.1 and 0.2 has these, and a call seldom does.
_IN_OLD_RECORDS = {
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


def resolve(defaults: Fields, overrides: Overrides, sizes: Sizes) -> Options:
    """The options of one call, on a model that has these defaults and sizes."""
    fields = merge(defaults, overrides)
    if fields["num_quantizers"] is None:
        fields["num_quantizers"] = sizes.num_codebooks
    check_count("num_quantizers", fields["num_quantizers"], sizes.num_codebooks)
    if fields["vbr"] and fields["bandwidth"] is None:
        fields = _at_own_bitrate(fields, sizes)
    fields["vbr"] = fields["bandwidth"] is not None if fields["vbr"] is None else fields["vbr"]
    fields["normalize"] = sizes.depends_on_level and (
        fields["vbr"] if fields["normalize"] is None else fields["normalize"]
    )
    if fields["vbr"]:
        longest = min(round(_LONGEST_PAUSE_SECONDS * sizes.frame_rate), _LONGEST_PAUSE_FRAMES)
        fields["max_duration"] = fields.get("vbr_max_duration", longest)
        fields["full_rate_layers"] = fields.get("vbr_full_rate_layers", 0)
    if (options := _freeze(fields)).control is not Control.BITRATE:
        return options
    options = fit_bandwidth(options, sizes)
    if overrides.get("num_quantizers") not in (None, options.num_quantizers):
        raise ValueError(
            f"A bandwidth (or bitrate) chooses the depth, which is {options.num_quantizers} here, "
            "so it contradicts num_quantizers."
        )
    return options


def merge(defaults: Fields, overrides: Overrides) -> Fields:
    """`defaults` under `overrides`. Overrides must agree with each other, and a default gives way to any of them."""
    check_names(overrides, OPTION_NAMES, "option")
    if is_old_record(overrides):
        overrides = upgrade(overrides)
    given = {name: value for name, value in overrides.items() if value is not None}
    given |= {name: value.item() for name, value in given.items() if isinstance(value, np.generic)}
    if len(controls := [name for name in CONTROL_NAMES if name in given]) > 1:
        raise ValueError(f"{controls[1]} contradicts {controls[0]}, as it takes its place. Give only one of them.")
    if "compression_rate" in given:
        given["compression_rate"] = np.asarray(given["compression_rate"]).tolist()
    if "bandwidth" not in given and (amounts := [name for name in (*controls, "num_quantizers") if name in given]):
        if given.get("vbr"):
            raise ValueError(f"vbr=True keeps to a bandwidth, so it contradicts {amounts[0]}.")
        if not controls and (defaults["bandwidth"] is not None or defaults["vbr"]):
            given["compression_rate"] = 1.0  # As in transformers, a depth alone means plain RVQ.
        given["vbr"] = False
    elif "bandwidth" in given:
        given.setdefault("vbr", None)
    for_vbr = {name: given[name[4:]] for name in VBR_FIELDS if name[4:] in given}
    return _give_way(defaults, given) | given | for_vbr


def replaced_by(later: Mapping[str, Any]) -> set[str]:
    """The earlier options that a control in `later` replaces: the other controls, and for a bandwidth the depth."""
    if all(later.get(name) is None for name in CONTROL_NAMES):
        return set()
    depth = [] if later.get("bandwidth") is None else ["num_quantizers"]
    return {*CONTROL_NAMES, *depth} - later.keys()


def from_record(record: Mapping[str, Any]) -> Options:
    """The options that any release stored, as `dataclasses.asdict` of them."""
    check_names(record, OPTION_NAMES, "stored option")
    fields = asdict(OptionFields()) | (dict(record) if "rate_control" in record else upgrade(record))
    return _freeze(fields | {name: bool(fields[name]) for name in ("vbr", "normalize")})


def is_old_record(options: Mapping[str, Any]) -> bool:
    """Whether these are all the options as 0.1 or 0.2 stored them."""
    return options.keys() >= _IN_OLD_RECORDS and "rate_control" not in options


def upgrade(stored: Mapping[str, Any]) -> Fields:
    """The meaning of fields from 0.1 or 0.2. They held up to three controls, of which the last was in force."""
    fields = asdict(OptionFields(vbr=False)) | dict(stored) | dict.fromkeys(CONTROL_NAMES)
    for name in CONTROL_NAMES:
        if stored.get(name) is not None:
            fields = _without_control(fields, name) | {name: stored[name]}
    return fields if _has_penalty(fields) else fields | {"full_rate_layers": 0}


def _give_way(defaults: Fields, given: Fields) -> Fields:
    """The defaults, less those that do not go with what is given."""
    fields, was_similarity = dict(defaults), defaults["segmenter"] in SIMILARITY_SEGMENTERS
    is_similarity = given.get("segmenter", defaults["segmenter"]) in SIMILARITY_SEGMENTERS
    if is_similarity != was_similarity:  # A similarity makes no sense as a penalty, nor a penalty as a similarity.
        fields |= {"threshold": None, "rate_control": None}
    for name in given.keys() & CONTROL_NAMES:
        fields = _without_control(fields, name)
    if isinstance(fields["compression_rate"], list | tuple) and isinstance(given.get("num_quantizers"), int):
        fields["compression_rate"] = fields["compression_rate"][: given["num_quantizers"]]
    # A model's own search stays out of a call for the paper's. So a rate of 1 is always plain RVQ.
    if "compression_rate" in given:
        fields["beam_size"] = 1
        if defaults["rate_control"] is None:  # The nominal rate was that of an earlier control.
            fields["nominal_rate"] = None
    if "compression_rate" in given or (_has_penalty(defaults) and not _has_penalty(fields | given)):
        fields["full_rate_layers"] = 0
    if given.get("layerwise") is False:
        fields |= {"anchor_layer": "all", "full_rate_layers": 0}
    if not fields["full_rate_layers"]:
        fields.pop("vbr_full_rate_layers", None)
    return fields


def _at_own_bitrate(fields: Fields, sizes: Sizes) -> Fields:
    """The fields, with a bandwidth of what their fixed rate spends."""
    if fields["threshold"] is not None:
        raise ValueError("vbr=True needs a bandwidth, and this model has a threshold in place of one. Give one.")
    bitrate = min(
        expected_bitrate(_freeze(fields | {"vbr": False, "normalize": False}), sizes),
        sizes.layer_bitrate * sizes.num_codebooks,
    )
    return _without_control(fields, "bandwidth") | {"bandwidth": round(bitrate / 1000, 9)}


def _without_control(fields: Fields, successor: str) -> Fields:
    """A model that does not say how to meet a bandwidth does so in the way of the control that it had."""
    learned: Fields = {}
    if successor != "compression_rate" and fields["compression_rate"] is not None:
        learned["nominal_rate"] = fmean(np.ravel(fields["compression_rate"]))
    if successor == "bandwidth" and fields["threshold"] is not None and _has_penalty(fields):
        learned |= {"rate_control": "search", "initial_penalty": fields["threshold"] or None}
    return fields | dict.fromkeys(CONTROL_NAMES) | {name: learned[name] for name in learned if fields[name] is None}


def _has_penalty(fields: Fields) -> bool:
    if fields["bandwidth"] is not None:
        return bool(fields["rate_control"] == "search")
    return fields["threshold"] is not None and fields["segmenter"] not in SIMILARITY_SEGMENTERS


def _freeze(fields: Fields) -> Options:
    """Fill in what is unset, and drop what has no effect on the tokens, so that equal options compare equal."""
    method: Fields = {"rate_control": "fixed", "nominal_rate": DEFAULT_RATE, "initial_penalty": 1.0}
    method |= {name: fields[name] for name in BITRATE_NAMES if fields[name] is not None}
    check_rate_control(**method)
    rate = fields["compression_rate"]
    if all(fields[name] is None for name in CONTROL_NAMES):
        rate = method["nominal_rate"]
    if method["rate_control"] != "search":
        method["initial_penalty"] = None
    if fields["bandwidth"] is None:
        method = dict.fromkeys(BITRATE_NAMES)
    fields = fields | method | {"compression_rate": tuple(rate) if isinstance(rate, list) else rate}
    return Options(**{name: fields[name] for name in OPTION_NAMES})
