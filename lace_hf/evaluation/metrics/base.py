"""What a metric takes and gives, how audio is made ready for it, and how its model is loaded."""

import importlib
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import resample_poly

from ...audio.samples import Samples

RATE = 16_000
"""The sampling rate of PESQ and of every scoring model."""

PIECE_SECONDS = 40
"""Bounds a metric's memory, and leaves an utterance of LibriTTS whole, as the paper does."""


_log = logging.getLogger(__name__)


class Ratio(NamedTuple):
    """One clip's part of a corpus figure, which is the sum of the totals over the sum of the weights."""

    total: float
    weight: float = 1.0


class Pair(NamedTuple):
    """`(samples,)` audio to judge and its reference, both at `sampling_rate`, and what is said."""

    audio: Samples
    reference: Samples
    sampling_rate: int
    text: str = ""


@dataclass(frozen=True)
class MetricModels:
    """The models behind the metrics. The defaults are the paper's.

    Attributes:
        trust_remote_code: Allows UTMOS, which `torch.hub` runs from a GitHub repository.
        transcribes_references: Where a clip has no text, count word errors against what is heard in its reference.
    """

    asr_model: str = "openai/whisper-large-v3"
    speaker_model: str = "microsoft/wavlm-base-plus-sv"
    trust_remote_code: bool = False
    device: str = "cpu"
    transcribes_references: bool = False


class ClipMetric:
    """Scores one clip at a time.

    Attributes:
        model_name: The model behind the scores, if there is one, as results may publish it.
    """

    model_name: str | None = None

    def __call__(self, pair: Pair) -> Ratio:
        raise NotImplementedError


class Unavailable(OSError):
    """A metric's package or model could not be loaded."""


def public_name(model: str) -> str:
    """A Hub id as it is, and a path by its last name alone. Results get published."""
    return Path(model).resolve().name if Path(model).is_absolute() or Path(model).exists() else model


def import_package(name: str) -> Any:
    """A package that only some metrics need, so that the others work without it."""
    # Its usual fault is a CUDA build beside a CPU build of torch, and its own error does not say so.
    with loading("torchaudio, whose build must match torch's," if name == "torchaudio" else f"the package {name}"):
        return importlib.import_module(name)


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn a failure in the block into `Unavailable`. `what` must be fit to publish.

    Reasons get published and errors hold local paths, so the reason names the cause and the log gets the whole error.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or what).partition(".")[0]
        _log.warning("%s could not be loaded: %s", what, error)
        raise Unavailable(f'{package} is not installed; in a clone of lace-hf, run pip install ".[eval]"') from error
    except (OSError, ImportError, RuntimeError, ValueError) as error:
        _log.warning("%s could not be loaded: %s", what, error)
        source = f" in {error.name}" if isinstance(error, ImportError) and error.name else ""
        raise Unavailable(f"{what} could not be loaded ({type(error).__name__}{source})") from error


def check_signal(clips: list[Samples], sampling_rate: int, seconds: float) -> None:
    """Raise a `ValueError` if any of the clips is shorter than `seconds`, or silent."""
    if min(map(len, clips)) < seconds * sampling_rate:
        raise ValueError(f"shorter than {seconds:g} s")
    if any(np.ptp(clip) == 0 for clip in clips):
        raise ValueError("a constant signal")


def at_16khz(audio: Samples, sampling_rate: int) -> Samples:
    return resample_poly(audio, RATE, sampling_rate).astype(np.float32)


def pieces(audio: Samples, sampling_rate: int, seconds: float = PIECE_SECONDS) -> list[Samples]:
    """The fewest pieces of equal length that last at most `seconds`, less those of digital silence."""
    return [piece for piece, _ in paired_pieces(Pair(audio, audio, sampling_rate), seconds)]


def paired_pieces(pair: Pair, seconds: float = PIECE_SECONDS) -> list[tuple[Samples, Samples]]:
    """The audio and its reference, cut at the same times into the reference's `pieces`.

    Audio that runs on is cut off where the last piece reaches `seconds`.
    """
    length = len(pair.reference)
    longest = round(seconds * pair.sampling_rate)
    count = math.ceil(length / longest)
    starts = [index * length // count for index in range(count)]
    spans = map(slice, starts, [*starts[1:], starts[-1] + longest])
    return [(pair.audio[span], pair.reference[span]) for span in spans if np.ptp(pair.reference[span]) > 0]
