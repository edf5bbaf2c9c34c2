"""Forced alignment of a token set's rows, which gives the `phoneme_moves` that a phoneme-tracking model learns."""

import copy
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm, trange

from ...quantization.segments import stack_padded
from ...tts.modeling_lace_tts import LaceTTSForCausalLM
from ...tts.tracker import MAX_MOVE
from ...utils import check_names, jit

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# Each symbol starts out having seen this many segments, so that a rare one is not fitted to a few.
_PRIOR_CODES = 100.0
_PRIOR_LATENTS = 10.0
# Neighbouring segments are far from independent, so each is weaker evidence than a Gaussian says.
_ACOUSTIC_SCALE = 0.5
_LEAST_LOG_LIKELIHOOD = -20.0


class Utterance(NamedTuple):
    """The `(states,)` symbol of each HMM state, silence at both ends, and `(segments, ...)` features of the speech."""

    states: Integers
    features: NDArray[Any]


Posteriors = Iterable[tuple[Utterance, Floats]]
"""Utterances, each with the `(segments, states)` probability that a segment is in a state."""


class CodeCounts(NamedTuple):
    """`(layers, size, symbols)` probabilities of each code. The features are codes, and it takes hours of speech."""

    table: Floats

    def likelihoods(self, utterance: Utterance) -> Floats:
        each = [
            table[codes][:, utterance.states] for table, codes in zip(self.table, utterance.features.T, strict=True)
        ]
        # The layers are far from independent, so their evidence is averaged.
        return np.prod(each, 0) ** (1 / len(each))

    def fit(self, posteriors: Posteriors) -> "CodeCounts":
        counts = np.zeros_like(self.table)
        for (states, codes), posterior in posteriors:
            segments, found = posterior.nonzero()
            np.add.at(
                counts, (np.arange(len(counts)), codes[segments], states[found, None]), posterior[segments, found, None]
            )
        average = counts.sum(-1, keepdims=True) + 1
        counts += _PRIOR_CODES * average / average.sum(1, keepdims=True)
        return CodeCounts(counts / counts.sum(1, keepdims=True))


class LatentMeans(NamedTuple):
    """`(symbols, dim)` means of Gaussians that posterior a `(dim, dim)` precision. Minutes of speech are enough.

    The features are latents, less their speaker's mean. The shared precision learns to overlook what varies within a
    symbol, such as the pitch.
    """

    means: Floats
    precision: Floats

    def likelihoods(self, utterance: Utterance) -> Floats:
        symbols, where = np.unique(utterance.states, return_inverse=True)
        keys = self.means[symbols] @ self.precision
        scores = _ACOUSTIC_SCALE * (utterance.features @ keys.T - (keys * self.means[symbols]).sum(-1) / 2)
        return np.exp((scores - scores.max(-1, keepdims=True)).clip(_LEAST_LOG_LIKELIHOOD))[:, where]

    def fit(self, posteriors: Posteriors) -> "LatentMeans":
        sums, counts, squares = np.zeros_like(self.means), np.zeros(len(self.means)), np.zeros_like(self.precision)
        for (states, latents), posterior in posteriors:
            np.add.at(sums, states, posterior.T @ latents)
            np.add.at(counts, states, posterior.sum(0))
            squares += latents.T @ latents
        means = (sums + _PRIOR_LATENTS * self.means) / (counts + _PRIOR_LATENTS)[:, None]
        scatter = squares - sums.T @ means - means.T @ sums + means.T * counts @ means
        ridge = (1e-3 * np.trace(squares) / len(squares) + 1e-9) * np.eye(len(squares))
        return LatentMeans(means, max(counts.sum(), 1) * np.linalg.inv(scatter + ridge))


Emissions = CodeCounts | LatentMeans
"""`likelihoods` gives `(segments, states)`, up to a factor for each segment. `fit` is the M-step of Baum-Welch."""


# Which symbol of its text each segment belongs to, for a model that tracks phonemes.
#
# A left-to-right hidden Markov model is learned from the tokens and the text alone. It has a state for each symbol of
# the text, and each symbol has emissions (`emissions.py`), a self-loop and a probability of being skipped. A transition
# advances by 0 to `MAX_MOVE` states.

# Left to learn it, the aligner lets a stress mark stand for its vowel, and the model then learns to drop phones.
_PHONE_SKIP = 1e-3


class Aligner(NamedTuple):
    """The HMM: emissions, and the `(symbols,)` probabilities of a self-loop and of being skipped.

    Attributes:
        is_phone: `(symbols,)`: those that are hardly ever skipped, unlike spaces, stress marks and punctuation.
    """

    emissions: Emissions
    self_loops: Floats
    skips: Floats
    is_phone: NDArray[np.bool_]

    @classmethod
    def flat(cls, emissions: Emissions, is_phone: NDArray[np.bool_]) -> "Aligner":
        """A flat start: every symbol has the same timing."""
        return cls(emissions, np.full(len(is_phone), 0.7), np.where(is_phone, _PHONE_SKIP, 0.1), is_phone)

    def fit(self, utterances: Sequence[Utterance], iterations: int) -> "Aligner":
        """Learn by Baum-Welch, starting from this one."""
        aligner = self
        for _ in trange(iterations, desc="Aligning", unit="iteration", delay=2, leave=False):
            counts = np.zeros((3, len(self.self_loops)))
            emissions = aligner.emissions.fit(aligner._posteriors(utterances, counts))
            looped, left, skipped = counts
            skips = np.where(self.is_phone, _PHONE_SKIP, (skipped + 1) / (skipped + left + 2))
            aligner = Aligner(emissions, (looped + 1) / (looped + left + 2), skips, self.is_phone)
        return aligner

    def transitions(self, utterance: Utterance) -> Integers:
        """The `(segments,)` likeliest transitions. They sum to the number of states, if the speech is long enough."""
        return _viterbi(*map(np.log, self._probabilities(utterance)))

    def _posteriors(self, utterances: Sequence[Utterance], counts: Floats) -> Iterable[tuple[Utterance, Floats]]:
        for utterance in utterances:
            yield utterance, _forward_backward(utterance.states, *self._probabilities(utterance), *counts)

    def _probabilities(self, utterance: Utterance) -> tuple[Floats, Floats]:
        """`(segments, states)` emission likelihoods, and `(states, MAX_MOVE + 1)` transition probabilities."""
        symbols = utterance.states
        # Past the last state there is only the end, which cannot be skipped.
        skips, leaves = np.pad(self.skips[symbols], (0, MAX_MOVE), constant_values=1e-30), 1 - self.self_loops[symbols]
        transitions = [self.self_loops[symbols]]
        for step in range(1, MAX_MOVE + 1):
            transitions.append(leaves * (1 - skips[step : step + len(symbols)]))
            leaves = leaves * skips[step : step + len(symbols)]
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
                    scores[t + 1, state + step], backpointers[t + 1, state + step] = score, step
    path, state = np.empty(segments, np.int64), min(states, MAX_MOVE * segments)
    for t in range(segments, 0, -1):
        path[t - 1] = backpointers[t, state]
        state -= path[t - 1]
    return path


Row = Mapping[str, Any]

_CODE_LAYERS = 2
# For each way to align, the most clips that it learns from.
_CLIPS = {"codes": 4000, "latents": 1000}
_ITERATIONS = 20
_SPOKEN_CLIPS = 48
_SPOKEN_BATCH = 16
_TUNING_ITERATIONS = 4
# Between them, these have every sound of English several times.
_SENTENCES = (
    "The beige garage usually shelters a noisy motor, though nobody drives it.",
    "Should the young judge choose to laugh, or would he frown at such a thing?",
    "Four white ships crossed the bay, each carrying oil, sugar and wool.",
    "Yes! She thought of a better way to measure the length of a shadow.",
    "My father enjoys fresh cheese with a handful of yellow grapes.",
    "How often do birds sing before the warm southern rain arrives?",
    "Put the cook's pudding on the table, and bring three more chairs.",
    "A vision of joy appeared in their eyes as the crowd began to cheer.",
    "Thick fog hid the bridge, so we waited an hour for the early train.",
    "George found a little bottle under the cushion of the old couch.",
    "Are you sure that the zoo is open on Thursday evening?",
    "Good teachers explain with patience, and they never point at anyone.",
)


class ForcedAligner:
    """Fits an aligner to the rows, by their `"codes"` or their `"latents"`.

    Args:
        rows: They have `input_ids`, `audio_codes` and `speaker_id`. With none, it learns from the model's own speech.
        is_trained: The model has already learned where to put a symbol, such as a stress mark. The aligner then
            starts from the model's own speech, so that fine-tuning does not have to unlearn that.
    """

    def __init__(self, model: LaceTTSForCausalLM, rows: Sequence[Row], by: str, is_trained: bool) -> None:
        # A copy stays on the CPU, where the loader's workers can use it.
        self.by, self.quantizer = by, copy.deepcopy(model.codec).cpu().quantizer
        self.centers = self._centers(rows)
        symbols, size, dim = 1 + len(model.config.symbols), model.end_token, model.codec.config.latent_size
        layers = min(_CODE_LAYERS, model.num_layers)
        aligner = Aligner.flat(
            CodeCounts(np.full((layers, size, symbols), 1 / size))
            if by == "codes"
            else LatentMeans(np.zeros((symbols, dim)), np.eye(dim)),
            # By codes, the aligner keeps the phones without being told.
            np.array([False, *map(_is_phone, model.config.symbols)]) & (by == "latents"),
        )
        if is_trained:
            texts = [row["input_ids"] for row in rows[:: -(-len(rows) // _SPOKEN_CLIPS) or 1]]
            spoken = _spoken(model, texts or model.config.processor().tokenizer(list(_SENTENCES))["input_ids"])
            self.centers |= self._centers(spoken)
            aligner = aligner._replace(emissions=aligner.emissions.fit(map(self._own_alignment, spoken)))
            rows = rows or spoken
        self.aligner = aligner.fit(list(map(self._utterance, rows)), _TUNING_ITERATIONS if is_trained else _ITERATIONS)

    def __call__(self, row: Row) -> Integers:
        """The row's `(segments,)` transitions."""
        return self.aligner.transitions(self._utterance(row))

    def _utterance(self, row: Row) -> Utterance:
        states, codes = np.pad(row["input_ids"], 1), row["audio_codes"]
        if self.by == "codes":
            return Utterance(states, codes[:_CODE_LAYERS].T)
        latents = self._latents(codes)
        return Utterance(states, latents - self.centers.get(row["speaker_id"], latents.mean(0)))

    @torch.no_grad()
    def _latents(self, codes: np.ndarray) -> np.ndarray:
        return self.quantizer.decode(torch.tensor(codes).long()).float().numpy()

    def _centers(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        """Each speaker's mean latent."""
        means = defaultdict(list)
        for row in rows if self.by == "latents" else []:
            means[row["speaker_id"]].append(self._latents(row["audio_codes"]).mean(0))
        return {speaker: np.mean(each, 0) for speaker, each in means.items()}

    def _own_alignment(self, spoken: Row) -> tuple[Utterance, np.ndarray]:
        """With the `(segments, states)` that the model itself gave each segment."""
        states = spoken["moves"].cumsum() - spoken["moves"]
        return self._utterance(spoken), np.eye(len(spoken["input_ids"]) + 2)[states]


def to_learn_from(rows: datasets.Dataset, by: str) -> datasets.Dataset:
    """As many of the rows as an aligner of this kind needs, spread evenly."""
    check_names([by], _CLIPS, "data.align_by")
    return rows.with_format("numpy").select(range(0, len(rows), -(-len(rows) // _CLIPS[by])))


def _spoken(model: LaceTTSForCausalLM, texts: Sequence[Any]) -> list[Row]:
    """Rows of the model's speech for these phoneme ids, with its `moves`."""
    texts, was_training, spoken = sorted(texts, key=len), model.training, list[Row]()
    for first in tqdm(range(0, len(texts), _SPOKEN_BATCH), "Aligning to the model", delay=2, leave=False):
        batch = [torch.tensor(ids).long() for ids in texts[first : first + _SPOKEN_BATCH]]
        output = model.eval().generate(stack_padded(batch), stack_padded(list(map(torch.ones_like, batch))), seed=0)
        tokens = (output[name].cpu().numpy() for name in ("audio_codes", "phoneme_moves", "durations"))
        for ids, codes, moves, (durations, *_) in zip(batch, *tokens, strict=True):
            own = {"audio_codes": codes[:, durations > 0], "moves": moves[durations > 0]}
            spoken.append({"speaker_id": None, "input_ids": ids.numpy(), **own})
    model.train(was_training)
    return spoken


def _is_phone(symbol: str) -> bool:
    """Unicode has the marks for stress and length as modifier letters, apart from the phones."""
    return unicodedata.category(symbol[0]) in ("Ll", "Lo", "Lu")
