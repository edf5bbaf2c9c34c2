"""A left-to-right hidden Markov model of which symbol of its text each segment belongs to.

It is learned from the tokens and the text alone. It has a state for each symbol of the text, and each symbol has
emissions, a self-loop and a probability of being skipped. A transition advances by 0 to `MAX_MOVE` states.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import trange

from ...tts.tracker import MAX_MOVE
from ...utils import jit

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# Each symbol starts out having seen this many segments, so that a rare one is not fitted to a few.
_PRIOR_CODES = 100.0
_PRIOR_LATENTS = 10.0
# Neighbouring segments are far from independent, so each is weaker evidence than a Gaussian says.
_ACOUSTIC_SCALE = 0.5
_LEAST_LOG_LIKELIHOOD = -20.0
# Left to learn it, the HMM lets a stress mark stand for its vowel, and the TTS model then learns to drop phones.
_PHONE_SKIP = 1e-3


class Utterance(NamedTuple):
    """The `(states,)` symbol of each HMM state, silence at both ends, and `(segments, ...)` features of the speech."""

    states: Integers
    features: NDArray[Any]


Posteriors = Iterable[tuple[Utterance, Floats]]
"""Utterances, each with the `(segments, states)` probability that a segment is in a state."""


class CodeCounts(NamedTuple):
    """Categorical emissions: the `(layers, size, symbols)` probability of each code. They need hours of speech."""

    table: Floats

    def likelihoods(self, utterance: Utterance) -> Floats:
        layers = zip(self.table, utterance.features.T, strict=True)
        by_layer = [table[codes][:, utterance.states] for table, codes in layers]
        # The layers are far from independent, so their evidence is averaged.
        return np.prod(by_layer, 0) ** (1 / len(by_layer))

    def fit(self, posteriors: Posteriors) -> "CodeCounts":
        counts = np.zeros_like(self.table)
        layers = np.arange(len(counts))
        for (symbols, codes), posterior in posteriors:
            segments, states = posterior.nonzero()
            np.add.at(counts, (layers, codes[segments], symbols[states, None]), posterior[segments, states, None])
        average = counts.sum(-1, keepdims=True) + 1
        counts += _PRIOR_CODES * average / average.sum(1, keepdims=True)
        return CodeCounts(counts / counts.sum(1, keepdims=True))


class LatentMeans(NamedTuple):
    """Gaussian emissions: `(symbols, dim)` means that share a `(dim, dim)` precision. They need minutes of speech.

    The features are latents, less their speaker's mean. The shared precision learns to overlook what varies within a
    symbol, such as the pitch.
    """

    means: Floats
    precision: Floats

    def likelihoods(self, utterance: Utterance) -> Floats:
        symbols, symbol_of_state = np.unique(utterance.states, return_inverse=True)
        means = self.means[symbols]
        weights = means @ self.precision
        scores = _ACOUSTIC_SCALE * (utterance.features @ weights.T - (weights * means).sum(-1) / 2)
        relative = (scores - scores.max(-1, keepdims=True)).clip(_LEAST_LOG_LIKELIHOOD)
        return np.exp(relative)[:, symbol_of_state]

    def fit(self, posteriors: Posteriors) -> "LatentMeans":
        sums = np.zeros_like(self.means)
        counts = np.zeros(len(self.means))
        squares = np.zeros_like(self.precision)
        for (symbols, latents), posterior in posteriors:
            np.add.at(sums, symbols, posterior.T @ latents)
            np.add.at(counts, symbols, posterior.sum(0))
            squares += latents.T @ latents
        means = (sums + _PRIOR_LATENTS * self.means) / (counts + _PRIOR_LATENTS)[:, None]
        scatter = squares - sums.T @ means - means.T @ sums + means.T * counts @ means
        ridge = (1e-3 * np.trace(squares) / len(squares) + 1e-9) * np.eye(len(squares))
        return LatentMeans(means, max(counts.sum(), 1) * np.linalg.inv(scatter + ridge))


Emissions = CodeCounts | LatentMeans
"""`likelihoods` gives `(segments, states)`, up to a factor for each segment. `fit` is the M-step of Baum-Welch."""


class HMM(NamedTuple):
    """The emissions, and the `(symbols,)` probabilities of a self-loop and of being skipped.

    Attributes:
        is_phone: `(symbols,)`: those that are hardly ever skipped, unlike spaces, stress marks and punctuation.
    """

    emissions: Emissions
    self_loops: Floats
    skips: Floats
    is_phone: NDArray[np.bool_]

    @classmethod
    def flat(cls, emissions: Emissions, is_phone: NDArray[np.bool_]) -> "HMM":
        """A flat start: every symbol has the same timing."""
        return cls(emissions, np.full(len(is_phone), 0.7), np.where(is_phone, _PHONE_SKIP, 0.1), is_phone)

    def fit(self, utterances: Sequence[Utterance], iterations: int) -> "HMM":
        """Learn by Baum-Welch, starting from this one."""
        hmm = self
        for _ in trange(iterations, desc="Aligning", unit="iteration", delay=2, leave=False):
            counts = np.zeros((3, len(self.self_loops)))
            emissions = hmm.emissions.fit(hmm._posteriors(utterances, counts))
            looped, left, skipped = counts
            self_loops = (looped + 1) / (looped + left + 2)
            skips = np.where(self.is_phone, _PHONE_SKIP, (skipped + 1) / (skipped + left + 2))
            hmm = HMM(emissions, self_loops, skips, self.is_phone)
        return hmm

    def transitions(self, utterance: Utterance) -> Integers:
        """The `(segments,)` likeliest transitions. They sum to the number of states, if the speech is long enough."""
        emissions, transitions = self._probabilities(utterance)
        return _viterbi(np.log(emissions), np.log(transitions))

    def _posteriors(self, utterances: Sequence[Utterance], counts: Floats) -> Iterable[tuple[Utterance, Floats]]:
        """The E-step. As it goes, it adds each symbol's expected self-loops, exits and skips to the `counts`."""
        for utterance in utterances:
            emissions, transitions = self._probabilities(utterance)
            yield utterance, _forward_backward(utterance.states, emissions, transitions, *counts)

    def _probabilities(self, utterance: Utterance) -> tuple[Floats, Floats]:
        """`(segments, states)` emission likelihoods, and `(states, MAX_MOVE + 1)` transition probabilities."""
        symbols = utterance.states
        # Past the last state there is only the end, which cannot be skipped.
        skips = np.pad(self.skips[symbols], (0, MAX_MOVE), constant_values=1e-30)
        transitions = [self.self_loops[symbols]]
        reaches = 1 - self.self_loops[symbols]  # The probability of going at least `step` states on.
        for step in range(1, MAX_MOVE + 1):
            skips_there = skips[step : step + len(symbols)]
            transitions.append(reaches * (1 - skips_there))
            reaches = reaches * skips_there
        return self.emissions.likelihoods(utterance), np.stack(transitions, -1)


@jit()
def _forward_backward(
    symbols: Integers, emissions: Floats, transitions: Floats, looped: Floats, left: Floats, skipped: Floats
) -> Floats:
    """Return the `(segments, states)` posteriors, and add the expected counts to the last three arguments."""
    segments, states = emissions.shape
    # backward[t, s] is the likelihood of the rest of the speech, given segment t in state s. Each row is scaled.
    backward = np.zeros((segments + 1, states + MAX_MOVE))
    backward[segments, states] = 1.0
    for t in range(segments - 1, -1, -1):
        for state in range(states):
            for step in range(MAX_MOVE + 1):
                backward[t, state] += emissions[t, state] * transitions[state, step] * backward[t + 1, state + step]
        backward[t] /= backward[t].max() + 1e-300
    current = np.zeros(states + MAX_MOVE)
    current[0] = 1.0
    posteriors = np.zeros_like(emissions)
    for t in range(segments):
        following = np.zeros_like(current)
        for state in range(states):
            if current[state] < 1e-6:
                continue
            posteriors[t, state] = current[state]
            flow = transitions[state] * backward[t + 1, state : state + MAX_MOVE + 1]
            flow *= current[state] / (flow.sum() + 1e-300)
            following[state : state + MAX_MOVE + 1] += flow
            looped[symbols[state]] += flow[0]
            left[symbols[state]] += flow[1:].sum()
            for over in range(1, min(MAX_MOVE, states - state)):
                skipped[symbols[state + over]] += flow[over + 1 :].sum()
        current = following
    return posteriors


@jit()
def _viterbi(emissions: Floats, transitions: Floats) -> Integers:
    """The transitions of the best path, from the log probabilities."""
    segments, states = emissions.shape
    scores = np.full((segments + 1, states + MAX_MOVE), -np.inf)
    backpointers = np.zeros(scores.shape, np.int64)
    scores[0, 0] = 0.0
    for t in range(segments):
        for state in range(states):
            for step in range(MAX_MOVE + 1):
                score = scores[t, state] + emissions[t, state] + transitions[state, step]
                if score > scores[t + 1, state + step]:
                    scores[t + 1, state + step] = score
                    backpointers[t + 1, state + step] = step
    path = np.empty(segments, np.int64)
    state = min(states, MAX_MOVE * segments)
    for t in range(segments, 0, -1):
        path[t - 1] = backpointers[t, state]
        state -= path[t - 1]
    return path
