"""Forced alignment of a token set's rows, which gives the `phoneme_moves` that a phoneme-tracking model learns."""

import copy
import math
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import torch
from tqdm.auto import tqdm

from ...quantization.segments import stack_padded
from ...tts.modeling_lace_tts import LaceTTSForCausalLM
from ...utils import check_names
from .hmm import HMM, CodeCounts, Integers, LatentMeans, Utterance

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
    """Fits an HMM to the rows, by their `"codes"` or their `"latents"`.

    Args:
        rows: They have `input_ids`, `audio_codes` and `speaker_id`. With none, it learns from the model's own speech.
        is_trained: The model has already learned where to put a symbol, such as a stress mark. The aligner then
            starts from the model's own speech, so that fine-tuning does not have to unlearn that.
    """

    def __init__(self, model: LaceTTSForCausalLM, rows: Sequence[Row], by: str, is_trained: bool) -> None:
        self.by = by
        # A copy stays on the CPU, where the loader's workers can use it.
        self.quantizer = copy.deepcopy(model.codec).cpu().quantizer
        self.centers = self._centers(rows)
        hmm = _flat_start(model, by)
        if is_trained:
            texts = [row["input_ids"] for row in rows[:: _stride(len(rows), _SPOKEN_CLIPS)]]
            if not texts:
                texts = model.config.processor().tokenizer(list(_SENTENCES))["input_ids"]
            spoken = _spoken(model, texts)
            self.centers |= self._centers(spoken)
            hmm = hmm._replace(emissions=hmm.emissions.fit(map(self._own_alignment, spoken)))
            rows = rows or spoken
        iterations = _TUNING_ITERATIONS if is_trained else _ITERATIONS
        self.hmm = hmm.fit([self._utterance(row) for row in rows], iterations)

    def __call__(self, row: Row) -> Integers:
        """The row's `(segments,)` transitions."""
        return self.hmm.transitions(self._utterance(row))

    def _utterance(self, row: Row) -> Utterance:
        states = np.pad(row["input_ids"], 1)
        codes = row["audio_codes"]
        if self.by == "codes":
            return Utterance(states, codes[:_CODE_LAYERS].T)
        latents = self._latents(codes)
        return Utterance(states, latents - self.centers.get(row["speaker_id"], latents.mean(0)))

    @torch.no_grad()
    def _latents(self, codes: np.ndarray) -> np.ndarray:
        return self.quantizer.decode(torch.tensor(codes).long()).float().numpy()

    def _centers(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        """Each known speaker's mean latent."""
        if self.by != "latents":
            return {}
        means = defaultdict(list)
        for row in (row for row in rows if row["speaker_id"]):
            means[row["speaker_id"]].append(self._latents(row["audio_codes"]).mean(0))
        return {speaker: np.mean(each, 0) for speaker, each in means.items()}

    def _own_alignment(self, spoken: Row) -> tuple[Utterance, np.ndarray]:
        """The utterance, and the `(segments, states)` posteriors of the states that the model itself went through."""
        states = spoken["transitions"].cumsum() - spoken["transitions"]
        return self._utterance(spoken), np.eye(len(spoken["input_ids"]) + 2)[states]


def to_learn_from(rows: datasets.Dataset, by: str) -> datasets.Dataset:
    """As many of the rows as an aligner of this kind needs, spread evenly."""
    check_names([by], _CLIPS, "data.align_by")
    return rows.with_format("numpy").select(range(0, len(rows), _stride(len(rows), _CLIPS[by])))


def _stride(total: int, most: int) -> int:
    return max(math.ceil(total / most), 1)


def _flat_start(model: LaceTTSForCausalLM, by: str) -> HMM:
    num_symbols = 1 + len(model.config.symbols)  # The first is the silence at both ends.
    if by == "codes":
        shape = (min(_CODE_LAYERS, model.num_layers), model.end_token, num_symbols)
        # By codes, the HMM keeps the phones without being told.
        return HMM.flat(CodeCounts(np.full(shape, 1 / model.end_token)), np.zeros(num_symbols, bool))
    dim = model.codec.config.latent_size
    is_phone = np.array([False, *map(_is_phone, model.config.symbols)])
    return HMM.flat(LatentMeans(np.zeros((num_symbols, dim)), np.eye(dim)), is_phone)


def _spoken(model: LaceTTSForCausalLM, texts: Sequence[Any]) -> list[Row]:
    """Rows of the model's speech for these phoneme ids, with the `transitions` that it made."""
    texts = sorted(texts, key=len)
    was_training = model.training
    model.eval()
    spoken: list[Row] = []
    for first in tqdm(range(0, len(texts), _SPOKEN_BATCH), "Aligning to the model", delay=2, leave=False):
        batch = [torch.tensor(ids).long() for ids in texts[first : first + _SPOKEN_BATCH]]
        mask = stack_padded([torch.ones_like(ids) for ids in batch])
        output = model.generate(stack_padded(batch), mask, seed=0)
        tokens = (output[name].cpu().numpy() for name in ("audio_codes", "phoneme_moves", "durations"))
        for ids, codes, transitions, durations in zip(batch, *tokens, strict=True):
            is_real = durations[0] > 0
            own = {"audio_codes": codes[:, is_real], "transitions": transitions[is_real]}
            spoken.append({"speaker_id": None, "input_ids": ids.numpy(), **own})
    model.train(was_training)
    return spoken


def _is_phone(symbol: str) -> bool:
    """Unicode has the marks for stress and length as modifier letters, apart from the phones."""
    return unicodedata.category(symbol[0]) in ("Ll", "Lo", "Lu")
