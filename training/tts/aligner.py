"""Which symbol of its text each segment belongs to, for a model that tracks phonemes.

A hidden Markov model with one state per place in the text (`lace_hf.tts.aids.tracking`) is learned from the tokens and
the text alone. A symbol has a distribution over the codes of the first layers, and a chance to last and to be skipped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import trange

from lace_hf.tts.aids.tracking import MAX_MOVE
from lace_hf.utils.jit import jit

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_LAYERS = 2
_ROUNDS = 20
# Each symbol starts out having seen this many segments of average speech, so that rare ones stay possible.
_PRIOR_SEGMENTS = 100.0


class Aligner(NamedTuple):
    """`(layers, size, symbols)` chances of each code, and `(symbols,)` chances to go on and to be skipped."""

    emissions: Floats
    stays: Floats
    skips: Floats

    @classmethod
    def fit(cls, utterances: Sequence[tuple[Integers, Integers]], symbols: int, size: int) -> "Aligner":
        """Learn by Baum-Welch from pairs of `(phonemes,)` ids and aligned `(layers, segments)` codes."""
        layers = min(_LAYERS, len(utterances[0][1]))
        aligner = cls(np.full((layers, size, symbols), 1 / size), np.full(symbols, 0.7), np.full(symbols, 0.1))
        for _ in trange(_ROUNDS, desc="Aligning", unit="round", delay=2, leave=False):
            counts, (stayed, left, skipped) = np.zeros_like(aligner.emissions), np.zeros((3, symbols))
            for input_ids, codes in utterances:
                ids = np.pad(input_ids, 1)
                _count(ids, codes, *aligner._chances(ids, codes), counts, stayed, left, skipped)
            average = counts.sum(-1, keepdims=True) + 1
            counts += _PRIOR_SEGMENTS * average / average.sum(1, keepdims=True)
            emissions = counts / counts.sum(1, keepdims=True)
            aligner = cls(emissions, (stayed + 1) / (stayed + left + 2), (skipped + 1) / (skipped + left + 2))
        return aligner

    def moves(self, input_ids: Integers, codes: Integers) -> Integers:
        """`(segments,)`: the likeliest moves. They sum to the number of places, if the speech is long enough."""
        return _best_moves(*map(np.log, self._chances(np.pad(input_ids, 1), codes)))

    def _chances(self, ids: Integers, codes: Integers) -> tuple[Floats, Floats]:
        """`(segments, places)` of each segment's codes at each place, and `(places, moves)` of each move from it."""
        sounds = np.prod([table[layer][:, ids] for table, layer in zip(self.emissions, codes, strict=False)], 0)
        # Past the last place there is only the end, which cannot be skipped.
        skips, leaves = np.pad(self.skips[ids], (0, MAX_MOVE), constant_values=1e-30), 1 - self.stays[ids]
        moves = [self.stays[ids]]
        for move in range(1, MAX_MOVE + 1):
            moves.append(leaves * (1 - skips[move : move + len(ids)]))
            leaves = leaves * skips[move : move + len(ids)]
        # The layers are far from independent, so their evidence is averaged.
        return sounds ** (1 / len(self.emissions)), np.stack(moves, -1)


@jit()
def _count(
    ids: Integers,
    codes: Integers,
    sounds: Floats,
    moves: Floats,
    counts: Floats,
    stayed: Floats,
    left: Floats,
    skipped: Floats,
) -> None:
    """Add one utterance's expected events to the last four arguments."""
    segments, places = sounds.shape
    # ahead[t, p] is the chance of the rest of the speech, once segment t is at place p. Each row is scaled.
    ahead = np.zeros((segments + 1, places + MAX_MOVE))
    ahead[segments, places] = 1.0
    for t in range(segments - 1, -1, -1):
        for place in range(places):
            for move in range(MAX_MOVE + 1):
                ahead[t, place] += sounds[t, place] * moves[place, move] * ahead[t + 1, place + move]
        ahead[t] /= ahead[t].max() + 1e-300
    here = np.zeros(places + MAX_MOVE)
    here[0] = 1.0
    for t in range(segments):
        after = np.zeros_like(here)
        for place in range(places):
            if here[place] < 1e-6:
                continue
            for layer in range(len(counts)):
                counts[layer, codes[layer, t], ids[place]] += here[place]
            chances = moves[place] * ahead[t + 1, place : place + MAX_MOVE + 1]
            chances *= here[place] / (chances.sum() + 1e-300)
            after[place : place + MAX_MOVE + 1] += chances
            stayed[ids[place]] += chances[0]
            left[ids[place]] += chances[1:].sum()
            for over in range(1, min(MAX_MOVE, places - place)):
                skipped[ids[place + over]] += chances[over + 1 :].sum()
        here = after


@jit()
def _best_moves(sounds: Floats, moves: Floats) -> Integers:
    """Viterbi's path, from the logarithms of the chances."""
    segments, places = sounds.shape
    scores = np.full((segments + 1, places + MAX_MOVE), -np.inf)
    came_by = np.zeros(scores.shape, np.int64)
    scores[0, 0] = 0.0
    for t in range(segments):
        for place in range(places):
            for move in range(MAX_MOVE + 1):
                score = scores[t, place] + sounds[t, place] + moves[place, move]
                if score > scores[t + 1, place + move]:
                    scores[t + 1, place + move], came_by[t + 1, place + move] = score, move
    path, place = np.empty(segments, np.int64), min(places, MAX_MOVE * segments)
    for t in range(segments, 0, -1):
        path[t - 1] = came_by[t, place]
        place -= path[t - 1]
    return path
