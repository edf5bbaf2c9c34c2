"""The options of LACE, and the rules for combining them."""

import math
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from ..segmentation import SEGMENTERS, THRESHOLD_SEGMENTERS
from ..utils.names import check_names

# The dynamic programme keeps a byte per frame and segment, so this many frames cost it up to 1 GB.
MAX_FRAMES = 32_768
MAX_DURATION = 255
MAX_BEAM_SIZE = 256

Overrides = dict[str, Any]
"""Options by name, for one call. `None` keeps the default."""


def _option(default: Any, meaning: str, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"help": meaning, "metavar": metavar})


@dataclass(kw_only=True)
class OptionFields:
    """Each field here is a field of the codec's config, a keyword of `encode` and `quantize`, and a flag.

    Configs and token sets that were saved before an option existed get its default, so a new option's default must
    leave the tokens as they were.
    """

    segmenter: str = _option("joint", f"how frames are merged: {', '.join(SEGMENTERS)}", "NAME")
    compression_rate: float | int | list[float | int] | tuple[float | int, ...] = _option(
        0.4, "segments per frame, for all layers or for each; 1 is plain RVQ", "RATE[,RATE...]"
    )
    threshold: float | int | None = _option(None, "in place of the rate: a segment's price, or a similarity")
    max_duration: int = _option(4, "the longest segment", "FRAMES")
    anchor_layer: int | str = _option("all", "layers that choose boundaries freely; the rest use theirs", "N|all")
    layerwise: bool = _option(True, "whether each layer has segments of its own")
    num_quantizers: int | None = _option(None, "layers used", "N")
    density_neighbors: int = _option(5, "for density, the frames that a frame's density is taken over", "N")
    density_penalty: float | int = _option(0.2, "for density, how much a peak resists joining a segment", "WEIGHT")
    full_rate_layers: int = _option(0, "with a price, the first layers that never merge", "N")
    beam_size: int = _option(1, "choices of codes that a frame keeps from layer to layer; 1 is greedy", "N")
    bandwidth: float | int | None = _option(None, "the most to spend on codes and durations, per stream", "KBPS")


OPTION_NAMES = tuple(option.name for option in fields(OptionFields))
_SET_BY_BANDWIDTH = ("compression_rate", "threshold", "num_quantizers")


@dataclass(kw_only=True)
class Options(OptionFields):
    """A complete and consistent choice of options. docs/codec.md explains each."""

    num_quantizers: int

    def __post_init__(self) -> None:
        if self.segmenter not in SEGMENTERS:
            raise ValueError(f"Unknown segmenter {self.segmenter!r}. Choose from {', '.join(SEGMENTERS)}.")
        _check_count("num_quantizers", self.num_quantizers)
        _check_count("max_duration", self.max_duration, MAX_DURATION)
        _check_count("density_neighbors", self.density_neighbors)
        _check_count("beam_size", self.beam_size, MAX_BEAM_SIZE)
        _check_count("full_rate_layers", self.full_rate_layers, least=0)
        if self.bandwidth is not None and not (_is_number(self.bandwidth) and self.bandwidth > 0):
            raise ValueError(f"bandwidth must be a positive number of kbps, not {self.bandwidth!r}.")
        if not isinstance(self.layerwise, bool):
            raise ValueError(f"layerwise must be True or False, not {self.layerwise!r}.")
        if not _is_number(self.density_penalty) or self.density_penalty < 0:
            raise ValueError(f"density_penalty must be a number of at least 0, not {self.density_penalty!r}.")
        if self.anchor_layer != "all":
            _check_count('anchor_layer, if not "all",', self.anchor_layer)
            if not self.layerwise:
                raise ValueError("anchor_layer contradicts layerwise=False, where all layers share their segments.")
        for rate in self.rates:
            if not _is_number(rate) or not 0 < rate <= 1:
                raise ValueError(f"compression_rate must be above 0 and at most 1, not {rate!r}.")
        if self.threshold is None:
            if self.bandwidth is None:
                self._check_rates()
        elif not _is_number(self.threshold):
            raise ValueError(f"threshold must be a finite number, not {self.threshold!r}.")
        elif self.threshold < 0 and self.segmenter not in THRESHOLD_SEGMENTERS:
            raise ValueError(f"For {self.segmenter}, threshold is the price of a segment and must not be negative.")
        if self.is_priced and self.full_rate_layers and not self.layerwise:
            raise ValueError("full_rate_layers contradicts layerwise=False, where all layers share their segments.")

    def _check_rates(self) -> None:
        if len(self.rates) != self.num_quantizers:
            raise ValueError(
                f"compression_rate has {len(self.rates)} values but num_quantizers is {self.num_quantizers}. "
                "Give one rate, or one per layer."
            )
        for rate in self.rates:
            if rate * self.max_duration < 1 - 1e-9:
                raise ValueError(
                    f"compression_rate {rate:g} is impossible with max_duration {self.max_duration}: "
                    f"the lowest rate is 1/{self.max_duration}. Raise one of the two."
                )
        if not self.layerwise and len(set(self.rates)) > 1:
            raise ValueError("A compression_rate per layer contradicts layerwise=False, which has one segmentation.")

    @property
    def rates(self) -> tuple[float, ...]:
        """The compression rate of each layer."""
        rate = self.compression_rate
        return tuple(rate) if _is_per_layer(rate) else (rate,) * self.num_quantizers  # type: ignore[arg-type,return-value]

    @property
    def is_priced(self) -> bool:
        """Whether `threshold` is a price for each segment."""
        return self.threshold is not None and self.segmenter not in THRESHOLD_SEGMENTERS

    @property
    def unmerged_layers(self) -> int:
        """How many first layers have one segment for each frame, whatever the audio."""
        return self.full_rate_layers if self.is_priced else 0

    @property
    def free_layers(self) -> int:
        """How many layers may place a boundary anywhere."""
        return self.num_quantizers if isinstance(self.anchor_layer, str) else self.anchor_layer

    def override(self, overrides: Overrides, num_codebooks: int) -> "Options":
        """These options as defaults, under the overrides of one call. A default gives way to any override."""
        check_names(overrides, OPTION_NAMES, "option")
        given: dict[str, Any] = {name: value for name, value in overrides.items() if value is not None}
        if "threshold" in given and "compression_rate" in given:
            raise ValueError("threshold takes the place of compression_rate. Give only one of them.")
        if chosen := [name for name in _SET_BY_BANDWIDTH if name in given]:
            if "bandwidth" in given:
                raise ValueError(f"A bandwidth (or bitrate) chooses the rate and depth, so it contradicts {chosen[0]}.")
            given["bandwidth"] = None
        if "compression_rate" in given:
            given.setdefault("beam_size", 1)
        if hasattr(given.get("compression_rate"), "tolist"):
            given["compression_rate"] = given["compression_rate"].tolist()

        # A similarity makes no sense as a price, nor a price as a similarity.
        kinds = {name in THRESHOLD_SEGMENTERS for name in (self.segmenter, given.get("segmenter", self.segmenter))}
        if "compression_rate" in given or len(kinds) > 1:
            given.setdefault("threshold", None)
        depth = given.get("num_quantizers", self.num_quantizers)
        _check_count("num_quantizers", depth, num_codebooks)
        if _is_per_layer(self.compression_rate):
            given.setdefault("compression_rate", self.rates[:depth])
        if given.get("layerwise") is False:
            given = {"anchor_layer": "all", "full_rate_layers": 0} | given
        options = replace(self, **given)
        if options.full_rate_layers not in (0, self.full_rate_layers) and not options.is_priced:
            raise ValueError("full_rate_layers needs a price: give joint or dp a threshold, or use a rate per layer.")
        return options


def _is_per_layer(rate: object) -> bool:
    return isinstance(rate, list | tuple)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _check_count(name: str, value: Any, most: float = math.inf, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}.")
