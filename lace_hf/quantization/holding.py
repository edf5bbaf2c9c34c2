"""`vbr` for streams: a layer holds its code from chunk to chunk, unless a new one is worth its penalty.

No segment has to end at a chunk's edge, so a chunk of one frame saves as a whole clip does. The bandwidth caps the new
codes of each second.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..devices import to_device
from ..utils import jit
from .beam import Beam
from .bitrate import SHORTEST_MERGED_CHUNK, Sizes, expected_bitrate
from .codebooks import Codebook
from .lace import Layer
from .options import Options
from .quantizer import Quantizer, Stack
from .segments import Bools, Floats, Ints, to_durations
from .vbr import PAUSE_IMPORTANCE, SpeechError

# The penalty for a new code, as a fraction of the squared error that is left in speech.
_PENALTY = 0.06
# In a pause it is this much more, which only latents that jump will pay. They do beside a word that the encoder hears.
_PAUSE_PENALTY = 0.3
# After a sound, the latents take this long to become those of the background, which a pause then holds.
SETTLING_SECONDS = 0.16
# However much the chunks before it took of a second's codes, a chunk is left this fraction of its even share.
_LEAST_SHARE = 0.85
_BISECTIONS = 10


def can_hold(options: Options) -> bool:
    """Each layer decides alone when to take a new code, so none may be tied to another's boundaries."""
    return options.vbr and options.layerwise and options.free_layers >= options.num_quantizers


class Chunk(NamedTuple):
    """What one chunk of a stream may spend, and where.

    Attributes:
        held: `(layers,)`, the codes from before it.
        weights: `(frames,)`, how much each frame's error counts.
        surcharges: `(frames,)`, what a new code costs there beyond the penalty.
        is_renewed: `(frames,)`, where every layer begins a segment.
        depth: Only this many layers take new codes. They make up for the others' old ones.
        penalty: That of a new code, in squared error.
        num_codes: The new codes that it may have in all.
    """

    held: Ints
    weights: Floats
    surcharges: Floats
    is_renewed: Bools
    depth: int
    penalty: float
    num_codes: int


@dataclass
class HeldCodes:
    """One stream's past. No array is changed in place, which lets a shallow copy go on alone.

    Attributes:
        codes: `(layers,)`, those that it holds, which at first are the `faintest_codes`.
    """

    options: Options
    sizes: Sizes
    chunk_frames: int
    speech_error: SpeechError
    codes: Ints
    _error: float = 0.0
    # The frames for which each layer has had its code, and those since the last sound.
    _ages: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    _quiet_frames: int = 0
    # The new codes of each chunk of the last second, the latest first.
    _spent: tuple[int, ...] = ()

    def next_chunk(self, importance: Floats, has_new_gain: bool) -> Chunk:
        """The terms for the next chunk, whose frames have this `(frames,)` importance."""
        options = self.options
        frames = np.arange(len(importance))
        has_begun = len(self._ages) > 0
        first_renewal = 0 if has_new_gain or not has_begun else options.max_duration - self._ages.max()
        is_renewed = (frames >= first_renewal) & ((frames - first_renewal) % options.max_duration == 0)

        last_sound = np.maximum.accumulate(np.where(importance > 0, frames, -1 - self._quiet_frames))
        self._quiet_frames = int(frames[-1] - last_sound[-1])
        is_open = frames - last_sound <= round(SETTLING_SECONDS * self.sizes.frame_rate)
        weights = np.where(importance > 0, importance, is_open).clip(min=PAUSE_IMPORTANCE)

        num_codes = self._allowance(len(frames))
        rate = 1 if self.chunk_frames < SHORTEST_MERGED_CHUNK else options.rates[0]
        affordable = math.ceil(num_codes / (rate * max((is_open | is_renewed).sum(), 1)))
        # A layer that gets a code only now and then would do more harm while it holds that code.
        sustained = math.ceil(self._codes_per_frame / rate - 1e-9)
        depth = min(affordable, sustained, options.num_quantizers)
        penalty = _PENALTY * self._error if options.rate_control == "search" else 0.0
        surcharges = np.where(is_open, 0, _PAUSE_PENALTY * self._error if has_begun else np.inf)
        return Chunk(self.codes, weights, surcharges, is_renewed, depth, penalty, num_codes)

    def update(self, coded: "CodedChunk", importance: Floats) -> None:
        """Note what became of that chunk."""
        num_frames = len(importance)
        since_start = coded.is_start[:, ::-1].argmax(1) + 1
        self._ages = np.where(coded.is_start.any(1), since_start, self._ages + num_frames if len(self._ages) else 0)
        self.codes = coded.codes[:, -1]
        self._spent = (int(coded.is_start.sum()), *self._spent)[: self._chunks_per_second - 1]
        if importance.any():
            seconds = num_frames / self.sizes.frame_rate
            self._error = self.speech_error.update(coded.errors, importance.clip(max=1), seconds)
        elif not self._error:  # Until there is speech, the stream's first frames stand for it.
            self._error = float(coded.errors[0])

    @property
    def _chunks_per_second(self) -> int:
        return math.ceil(self.sizes.frame_rate / self.chunk_frames)

    @property
    def _codes_per_frame(self) -> float:
        return expected_bitrate(self.options, self.sizes) / self.sizes.layer_bitrate

    def _allowance(self, num_frames: int) -> int:
        """The most new codes with which every second that holds this chunk can keep to the cap."""
        share = self._codes_per_frame * self.chunk_frames
        count = self._chunks_per_second
        before = np.cumsum([0, *self._spent])
        after = (count - 1 - np.arange(len(before))) * math.ceil(_LEAST_SHARE * share - 1e-9)
        allowed = max(count * share - (before + after).max(), math.floor(_LEAST_SHARE * share))
        return max(int(allowed * num_frames / self.chunk_frames + 1e-9), 1)


@torch.no_grad()
def faintest_codes(quantizer: Quantizer, num_layers: int, codes: torch.Tensor) -> Ints:
    """`(layers,)`: those of all `codes` that have the shortest codewords, for layers that a stream cannot afford."""
    codebooks = [codebook for _, stack in quantizer.first_layers(num_layers) for codebook in stack.codebooks]
    return torch.stack([codebook.decode(codes).norm(dim=-1).argmin() for codebook in codebooks]).numpy(force=True)


class CodedChunk(NamedTuple):
    """`(layers, frames)` codes, where a segment starts in them, and the `(frames,)` squared errors that they leave."""

    codes: Ints
    is_start: Bools
    errors: Floats

    def layers(self) -> list[Layer]:
        """As tokens that decode alone, so a held code has a segment here too."""
        ends = np.roll(self.is_start, -1, 1)
        ends[:, -1] = True
        return [
            Layer(torch.from_numpy(codes[own]), to_durations(own, torch.device("cpu")), own)
            for codes, own in zip(self.codes, ends, strict=True)
        ]


@torch.no_grad()
def encode_chunks(
    quantizer: Quantizer, latents: torch.Tensor, chunks: Sequence[Chunk], options: Options
) -> list[CodedChunk]:
    """Code `(frames, dim)` latents, in which the chunks of several streams lie end to end."""
    lengths = [len(chunk.weights) for chunk in chunks]
    edges = np.cumsum(lengths)[:-1]
    spent = np.zeros(len(chunks), np.int64)
    stack_codes = []
    with torch.autocast(latents.device.type, enabled=False):
        for first, stack in quantizer.first_layers(options.num_quantizers):
            vectors = stack.project_in(latents.float())
            beam = _search_stack(vectors, stack, first, chunks, spent, options)
            stack_codes.append(beam.best_codes())
    errors = beam.best_residuals().square().sum(-1).double().numpy(force=True)
    codes = torch.cat(stack_codes).numpy(force=True)

    coded = []
    for chunk, own, own_errors in zip(chunks, np.split(codes, edges, 1), np.split(errors, edges), strict=True):
        is_start = (np.diff(own, prepend=chunk.held[:, None]) != 0) | chunk.is_renewed
        is_start[: options.full_rate_layers] = True
        coded.append(CodedChunk(own, is_start, own_errors))
    return coded


def _search_stack(
    vectors: torch.Tensor, stack: Stack, first: int, chunks: Sequence[Chunk], spent: Ints, options: Options
) -> Beam:
    """The beam after the stack whose layers count from `first`. Each chunk's new codes are added to `spent`."""
    lengths = [len(chunk.weights) for chunk in chunks]
    held = to_device(torch.from_numpy(np.repeat([chunk.held for chunk in chunks], lengths, 0)), vectors.device)
    depths = to_device(torch.from_numpy(np.repeat([chunk.depth for chunk in chunks], lengths)), vectors.device)
    # The codewords of layers that take no new code go first, so that the layers before them aim at what is left.
    idle = [
        codebook.decode(held[:, layer]) * (depths <= layer)[:, None]
        for layer, codebook in enumerate(stack.codebooks, first)
    ]
    beam = Beam(vectors - sum(idle), options.beam_size)
    for layer, codebook in enumerate(stack.codebooks, first):
        beam.residuals = beam.residuals + idle[layer - first][:, None]
        _advance(beam, codebook, layer, chunks, spent, options)
    return beam


def _advance(
    beam: Beam, codebook: Codebook, layer: int, chunks: Sequence[Chunk], spent: Ints, options: Options
) -> None:
    choices = beam.choices(codebook)
    edges = np.cumsum([len(chunk.weights) for chunk in chunks])[:-1]
    paths = []
    is_fixed = []
    for index, (chunk, scores) in enumerate(
        zip(chunks, np.split(choices.best_scores.numpy(force=True), edges), strict=True)
    ):
        path, is_start = _layer_path(scores, chunk, layer, chunk.num_codes - spent[index], options)
        spent[index] += is_start.sum()
        paths.append(path)
        # Only a segment of one frame is left for the beam to settle.
        is_fixed.append(~(is_start & np.append(is_start[1:], True)))
    shared = torch.from_numpy(np.where(np.concatenate(is_fixed), np.concatenate(paths), -1))
    beam.take(codebook, choices, to_device(shared, beam.residuals.device))


def _layer_path(scores: Floats, chunk: Chunk, layer: int, num_left: int, options: Options) -> tuple[Ints, Bools]:
    """One layer's `(frames,)` codes for its `(frames, size)` scores, and where it takes a new one."""
    held = chunk.held[layer]
    if layer < options.full_rate_layers:
        return scores.argmax(1), np.ones(len(scores), bool)
    if layer >= chunk.depth:
        return np.full(len(scores), held), np.zeros(len(scores), bool)

    most = math.ceil(num_left / (chunk.depth - layer))
    # Mimi's semantic layer, which carries the words, may change for nothing.
    least_penalty = chunk.penalty / 2 if layer else 0.0
    return _capped_path(scores * chunk.weights[:, None], held, chunk.surcharges, chunk.is_renewed, least_penalty, most)


@jit()
def _capped_path(
    scores: Floats, held: int, surcharges: Floats, is_renewed: Bools, least_penalty: float, most: int
) -> tuple[Ints, Bools]:
    """`_best_path` at the least penalty from this one up that starts at most `most` segments, or only the renewals."""
    path, is_start = _best_path(scores, held, surcharges, is_renewed, least_penalty)
    if is_start.sum() <= max(most, is_renewed.sum()):
        return path, is_start
    high = len(scores) * (scores.max() - scores.min())
    low = max(least_penalty, 1e-8 * high)
    path, is_start = _best_path(scores, held, surcharges, is_renewed, high)
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        tried, tried_starts = _best_path(scores, held, surcharges, is_renewed, middle)
        if tried_starts.sum() > most:
            low = middle
        else:
            high = middle
            path = tried
            is_start = tried_starts
    return path, is_start


@jit()
def _best_path(scores: Floats, held: int, surcharges: Floats, is_renewed: Bools, penalty: float) -> tuple[Ints, Bools]:
    """The Viterbi algorithm: the codes with the greatest sum of scores, less the penalty for each change."""
    num_frames, size = scores.shape
    totals = np.full(size, -np.inf)
    totals[held] = 0
    has_changed = np.zeros((num_frames, size), np.bool_)
    leaders = np.zeros(num_frames, np.int64)
    for frame in range(num_frames):
        leaders[frame] = totals.argmax()
        changed = totals[leaders[frame]] - (0.0 if is_renewed[frame] else penalty + surcharges[frame])
        for code in range(size):
            has_changed[frame, code] = is_renewed[frame] or changed > totals[code]
            totals[code] = scores[frame, code] + (changed if has_changed[frame, code] else totals[code])

    path = np.zeros(num_frames, np.int64)
    is_start = np.zeros(num_frames, np.bool_)
    code = int(totals.argmax())
    for frame in range(num_frames - 1, -1, -1):
        path[frame] = code
        is_start[frame] = has_changed[frame, code]
        if is_start[frame]:
            code = leaders[frame]
    return path, is_start
