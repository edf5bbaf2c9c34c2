"""The rules by which options combine. Config fields, keywords, flags and recipes all come through here."""

from collections.abc import Mapping
from dataclasses import asdict
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ..migrations import upgrade_options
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
VBR_FIELDS = {"vbr_max_duration": "max_duration", "vbr_full_rate_layers": "full_rate_layers"}
_LONGEST_PAUSE_SECONDS = 2.56
_LONGEST_PAUSE_FRAMES = 128

Fields = dict[str, Any]
"""A value for every option and perhaps for the `VBR_FIELDS`, as a config holds them. At most one control is set."""


def resolve(defaults: Fields, overrides: Overrides, sizes: Sizes) -> Options:
    """The options of one call, on a model that has these defaults and sizes."""
    fields = merge(defaults, overrides)
    if fields["num_quantizers"] is None:
        fields["num_quantizers"] = sizes.num_codebooks
    check_count("num_quantizers", fields["num_quantizers"], sizes.num_codebooks)

    if fields["vbr"] is None:
        fields["vbr"] = fields["bandwidth"] is not None
    elif fields["vbr"] and fields["bandwidth"] is None:
        fields = _at_own_bitrate(fields, sizes)
    if not sizes.depends_on_level:
        fields["normalize"] = False
    elif fields["normalize"] is None:
        fields["normalize"] = fields["vbr"]
    if fields["vbr"]:
        longest = min(round(_LONGEST_PAUSE_SECONDS * sizes.frame_rate), _LONGEST_PAUSE_FRAMES)
        fields["max_duration"] = fields.get("vbr_max_duration", longest)
        fields["full_rate_layers"] = fields.get("vbr_full_rate_layers", 0)

    options = _freeze(fields)
    if options.control is not Control.BITRATE:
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
    given = {name: value for name, value in upgrade_options(overrides).items() if value is not None}
    given |= {name: value.item() for name, value in given.items() if isinstance(value, np.generic)}
    if "compression_rate" in given:
        given["compression_rate"] = np.asarray(given["compression_rate"]).tolist()
    given |= _implied_by(given, defaults)
    for_vbr = {twin: given[name] for twin, name in VBR_FIELDS.items() if name in given}
    return _give_way(defaults, given) | given | for_vbr


def _implied_by(given: Fields, defaults: Fields) -> Fields:
    """What a control or a depth in the call says of `vbr` and of the rate."""
    controls = [name for name in CONTROL_NAMES if name in given]
    if len(controls) > 1:
        raise ValueError(f"{controls[1]} contradicts {controls[0]}, as it takes its place. Give only one of them.")
    if "bandwidth" in given:
        return {"vbr": given.get("vbr")}
    amounts = [name for name in (*controls, "num_quantizers") if name in given]
    if not amounts:
        return {}
    if given.get("vbr"):
        raise ValueError(f"vbr=True keeps to a bandwidth, so it contradicts {amounts[0]}.")
    if not controls and (defaults["bandwidth"] is not None or defaults["vbr"]):
        return {"vbr": False, "compression_rate": 1.0}  # As in transformers, a depth alone means plain RVQ.
    return {"vbr": False}


class Assignments(NamedTuple):
    """The options that were assigned to a config one by one, over the model's `own`. They count as one call."""

    own: Fields
    given: Overrides

    def merged(self) -> Fields:
        return merge(self.own, self.given)

    def then(self, name: str, value: Any) -> "Assignments":
        """With one more, which takes the place of any that it contradicts. None clears the option."""
        if value is None:
            return Assignments(self.merged() | {name: None}, _without(self.given, {name}))
        replaced = {"bandwidth"} if name == "num_quantizers" else replaced_by({name: value})
        # A bandwidth is met in the way of the control that it replaces, so that one becomes the model's own.
        own = self.merged() if replaced.intersection(self.given, CONTROL_NAMES) else self.own
        return Assignments(own, _without(self.given, replaced) | {name: value})


def _without(overrides: Overrides, names: set[str]) -> Overrides:
    return {name: value for name, value in overrides.items() if name not in names}


def replaced_by(later: Mapping[str, Any]) -> set[str]:
    """The earlier options that a control in `later` replaces: the other controls, and for a bandwidth the depth."""
    if all(later.get(name) is None for name in CONTROL_NAMES):
        return set()
    depth = [] if later.get("bandwidth") is None else ["num_quantizers"]
    return {*CONTROL_NAMES, *depth} - later.keys()


def from_record(record: Mapping[str, Any]) -> Options:
    """The options that any release stored, as `dataclasses.asdict` of them."""
    check_names(record, OPTION_NAMES, "stored option")
    fields = asdict(OptionFields()) | upgrade_options(record)
    return _freeze(fields | {name: bool(fields[name]) for name in ("vbr", "normalize")})


def _give_way(defaults: Fields, given: Fields) -> Fields:
    """The defaults, less those that do not go with what is given."""
    fields = dict(defaults)
    was_similarity = defaults["segmenter"] in SIMILARITY_SEGMENTERS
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
    at_fixed_rate = _freeze(fields | {"vbr": False, "normalize": False})
    bitrate = min(expected_bitrate(at_fixed_rate, sizes), sizes.layer_bitrate * sizes.num_codebooks)
    return _without_control(fields, "bandwidth") | {"bandwidth": round(bitrate / 1000, 9)}


def _without_control(fields: Fields, successor: str) -> Fields:
    """A model that does not say how to meet a bandwidth does so in the way of the control that it had."""
    learned: Fields = {}
    if successor != "compression_rate" and fields["compression_rate"] is not None:
        learned["nominal_rate"] = fmean(np.ravel(fields["compression_rate"]))
    if successor == "bandwidth" and fields["threshold"] is not None and _has_penalty(fields):
        learned |= {"rate_control": "search", "initial_penalty": fields["threshold"] or None}
    unless_set = {name: value for name, value in learned.items() if fields[name] is None}
    return fields | dict.fromkeys(CONTROL_NAMES) | unless_set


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
