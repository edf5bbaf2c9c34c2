"""The options of LACE. `resolution.py` combines them, and docs/reference/options.md explains them."""

import math
from dataclasses import FrozenInstanceError, dataclass, field, fields, replace
from enum import Enum, auto
from numbers import Integral, Real
from typing import Any

SEGMENTER_NAMES = ("joint", "dp", "cosine", "density")
SIMILARITY_SEGMENTERS = ("cosine", "density")
"""Those whose threshold is a similarity, τ. For the others it is the penalty for a segment, in squared error."""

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

    What was stored before an option existed gets its default, so a new option's default must leave tokens as they were.
    """

    compression_rate: float | int | list[float | int] | tuple[float | int, ...] | None = _option(
        None, "segments per frame, for all layers or for each; 1 is plain RVQ", "RATE[,RATE...]"
    )
    threshold: float | int | None = _option(None, "in place of the rate: a penalty for each segment, or a similarity")
    bandwidth: float | int | None = _option(None, "in place of the rate and depth: the most kbps for a stream", "KBPS")
    vbr: bool | None = _option(None, "with a bandwidth, spend almost nothing on pauses")
    normalize: bool | None = _option(None, "bring quiet speech to the level that suits Mimi (default: with vbr)")
    num_quantizers: int | None = _option(None, "layers used", "N")

    segmenter: str = _option("joint", f"how frames are merged: {', '.join(SEGMENTER_NAMES)}", "NAME")
    max_duration: int = _option(4, "the longest segment", "FRAMES")
    anchor_layer: int | str = _option("all", "layers that choose boundaries freely; the rest use theirs", "N|all")
    layerwise: bool = _option(True, "whether each layer has segments of its own")
    full_rate_layers: int = _option(0, "the first layers that never merge", "N")
    beam_size: int = _option(1, "choices of codes that a frame keeps from layer to layer; 1 is greedy", "N")
    density_neighbors: int = _option(5, "for density, the frames that a frame's density is taken over", "N")
    density_penalty: float | int = _option(0.2, "for density, how much a peak resists joining a segment", "WEIGHT")

    rate_control: str | None = _option(None, "how a bandwidth is met: by a fixed rate, or by a search", "fixed|search")
    nominal_rate: float | int | None = _option(None, "the rate that a bandwidth's depth is chosen for", "RATE")
    initial_penalty: float | int | None = _option(None, "where the search for a bandwidth's penalty starts", "PENALTY")


OPTION_NAMES = tuple(option.name for option in fields(OptionFields))
CONTROL_NAMES = ("compression_rate", "threshold", "bandwidth")
BITRATE_NAMES = ("rate_control", "nominal_rate", "initial_penalty")
"""How a model meets a bandwidth. They are None in `Options` that have another control."""


class Control(Enum):
    """What decides the number of segments."""

    FIXED_RATE = auto()  # The paper's γ.
    SIMILARITY = auto()  # The paper's τ.
    PENALTY = auto()  # λ in error + λ × segments.
    BITRATE = auto()


@dataclass(kw_only=True)
class Options(OptionFields):
    """A complete, consistent and frozen choice of options, with exactly one control."""

    num_quantizers: int
    vbr: bool = False
    normalize: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.segmenter, str) or self.segmenter not in SEGMENTER_NAMES:
            raise ValueError(f"Unknown segmenter {self.segmenter!r}. Choose from {', '.join(SEGMENTER_NAMES)}.")
        check_count("num_quantizers", self.num_quantizers)
        check_count("max_duration", self.max_duration, MAX_DURATION)
        check_count("density_neighbors", self.density_neighbors)
        check_count("beam_size", self.beam_size, MAX_BEAM_SIZE)
        check_count("full_rate_layers", self.full_rate_layers, least=0)
        _check_number("density_penalty", self.density_penalty, "a number of at least 0", least=0)
        if self.anchor_layer != "all":
            check_count('anchor_layer, if not "all",', self.anchor_layer)
        for name in ("layerwise", "vbr", "normalize"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}.")
        if not self.layerwise and (self.anchor_layer != "all" or self.full_rate_layers):
            name = "full_rate_layers" if self.full_rate_layers else "anchor_layer"
            raise ValueError(f"{name} contradicts layerwise=False, where all layers share their segments.")
        if sum(getattr(self, name) is not None for name in CONTROL_NAMES) != 1:
            raise ValueError(f"Options have exactly one of {', '.join(CONTROL_NAMES)}.")
        match self.control:
            case Control.FIXED_RATE:
                self._check_rates()
            case Control.SIMILARITY:
                _check_number("threshold", self.threshold, "a finite number")
            case Control.PENALTY:
                _check_number(f"For {self.segmenter}, threshold", self.threshold, "a penalty of at least 0", least=0)
            case Control.BITRATE:
                self._check_bitrate()

    def __setattr__(self, name: str, value: Any) -> None:
        # A frozen dataclass cannot inherit from one that the config needs to change.
        if name in vars(self):
            raise FrozenInstanceError(f"Options are frozen. To change {name}, pass it to the call that made them.")
        super().__setattr__(name, value)

    @property
    def control(self) -> Control:
        if self.threshold is not None:
            return Control.SIMILARITY if self.segmenter in SIMILARITY_SEGMENTERS else Control.PENALTY
        return Control.FIXED_RATE if self.bandwidth is None else Control.BITRATE

    @property
    def rates(self) -> tuple[float, ...]:
        """Each layer's compression rate, or for a bandwidth its nominal one. A threshold has none."""
        rate: Any = self.nominal_rate if self.compression_rate is None else self.compression_rate
        if rate is None:
            return ()
        return rate if isinstance(rate, tuple) else (rate,) * self.num_quantizers

    @property
    def free_layers(self) -> int:
        """How many layers may place a boundary anywhere."""
        return self.num_quantizers if isinstance(self.anchor_layer, str) else self.anchor_layer

    def with_control(self, **changes: Any) -> "Options":
        """These options with another control, which `changes` gives whole."""
        unset: Overrides = dict.fromkeys(CONTROL_NAMES + BITRATE_NAMES) | {"vbr": False}
        return replace(self, **unset | changes)

    def _check_rates(self) -> None:
        if len(self.rates) != self.num_quantizers:
            raise ValueError(
                f"compression_rate has {len(self.rates)} values but num_quantizers is {self.num_quantizers}. "
                "Give one rate, or one per layer."
            )
        for rate in self.rates:
            _check_rate("compression_rate", rate)
            if rate * self.max_duration < 1 - 1e-9:
                raise ValueError(
                    f"compression_rate {rate:g} is impossible with max_duration {self.max_duration}: "
                    f"the lowest rate is 1/{self.max_duration}. Raise one of the two."
                )
        if not self.layerwise and len(set(self.rates)) > 1:
            raise ValueError("A compression_rate per layer contradicts layerwise=False, which has one segmentation.")

    def _check_bitrate(self) -> None:
        _check_number("bandwidth", self.bandwidth, "a positive number of kbps", least=math.ulp(0))
        check_rate_control(self.rate_control, self.nominal_rate, self.initial_penalty)
        if self.rate_control == "search":
            if self.segmenter in SIMILARITY_SEGMENTERS:
                raise ValueError(f'rate_control="search" finds a penalty, which {self.segmenter} does not take.')
        elif self.full_rate_layers and self.nominal_rate != 1:
            raise ValueError('With a bandwidth, full_rate_layers needs rate_control="search".')


def check_rate_control(rate_control: Any, nominal_rate: Any, initial_penalty: Any) -> None:
    """Raise unless these are a way to meet a bandwidth. Only a search needs the penalty."""
    _check_rate("nominal_rate", nominal_rate)
    if rate_control not in ("fixed", "search"):
        raise ValueError(f'rate_control must be "fixed" or "search", not {rate_control!r}.')
    if rate_control == "search" or initial_penalty is not None:
        _check_number("initial_penalty", initial_penalty, "a positive number", least=math.ulp(0))


def check_count(name: str, value: Any, most: float = math.inf, least: int = 1) -> None:
    """Raise unless the option `name` is a whole number in this range."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}.")


def _check_rate(name: str, rate: Any) -> None:
    _check_number(name, rate, "above 0 and at most 1", least=math.ulp(0), most=1)


def _check_number(name: str, value: Any, wanted: str, least: float = -math.inf, most: float = math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and least <= value <= most):
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
