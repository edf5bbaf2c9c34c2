"""Batches for training the TTS model with transformers' `Trainer`, or in a loop of one's own."""

import itertools
import os
import zlib
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import torch

from ...data.token_sets import read_tokens
from ...hub.credits import DATASET, add_credits
from ...tts.modeling_lace_tts import IGNORED, LaceTTSForCausalLM
from ...tts.processing_lace_tts import REFERENCE_SECONDS
from .aligner import ForcedAligner, Row, to_learn_from
from .model import check_fit
from .utterances import by_speaker, item_of, stack_items

_COLUMNS = ("text", "audio_codes", "durations")


class LaceTTSCollator:
    """Turns rows of an aligned token set into a batch with `labels`. The same rows always give the same batch.

    Args:
        model: The TTS model. The token set must have its codec and options.
        rows: The folder of the training set, which is then checked against the model and credited on its card. Its
            rows will do too. Each utterance gets another of its speaker's as its reference, and a model with
            `track_phonemes` gets an aligner that is fitted to them. Without it, references come from within the batch,
            and the aligner learns from the model's own speech.
        reference_dropout: The fraction of utterances that get no reference, so that the model can speak without one.
    """

    def __init__(
        self,
        model: LaceTTSForCausalLM,
        rows: str | os.PathLike[str] | datasets.Dataset | None = None,
        reference_dropout: float = 0.1,
    ) -> None:
        if not 0 <= reference_dropout <= 1:
            raise ValueError(f"reference_dropout must be from 0 to 1, not {reference_dropout}.")
        table: Any = rows
        if isinstance(rows, str | os.PathLike):
            table, record = read_tokens(rows)
            check_fit(record, model, str(rows))
            hub_id = record["data"]["hub_id"]
            add_credits(model.config.codec_config, hub_id and DATASET + hub_id)
        self.reference_dropout = reference_dropout
        self.reference_frames = round(REFERENCE_SECONDS * model.config.codec_config.frame_rate)
        self.num_layers = model.config.codec_config.options().num_quantizers
        self.tokenizer = model.config.processor().tokenizer
        self.rows = None if table is None else table.with_format("numpy")
        self.fingerprints = model.codec.fingerprints()
        self.by_speaker = {} if table is None else by_speaker(table["speaker_id"])
        self.align = self._aligner(model) if model.config.track_phonemes else None

    def __call__(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        """The keywords of the model's `forward`, with `labels` of shape `(batch, segments * layers)`."""
        rows = list(map(self._with_phonemes, rows))
        # With no random state to save, a resumed run and a repeated evaluation get the same references.
        rng = np.random.default_rng([zlib.crc32(row["audio_codes"].tobytes()) for row in rows])
        items = [item_of(row, self._reference(row, rows, rng), self.reference_frames, rng, self.align) for row in rows]
        batch = stack_items(items)
        labels = batch["audio_codes"].masked_fill(batch["durations"] == 0, IGNORED)
        return batch | {"labels": labels.mT.flatten(1)}

    def _with_phonemes(self, row: Row) -> Row:
        if missing := [name for name in _COLUMNS if name not in row]:
            raise ValueError(
                f"These rows have no {missing[0]}. They must be those of a token set, and Trainer must be told to keep "
                "their columns, with TrainingArguments(remove_unused_columns=False)."
            )
        name = f"The clip {row.get('id', '')}".strip()
        if row.get("fingerprint") not in (None, *self.fingerprints):
            raise ValueError(f"{name} was tokenized with another codec than this model's.")
        codes = np.array([np.asarray(layer) for layer in row["audio_codes"]], np.int64)
        durations = np.array([np.asarray(layer) for layer in row["durations"]], np.int64)
        if len(codes) != self.num_layers or (durations != durations[0]).any():
            raise ValueError(
                f"{name} does not have this model's {self.num_layers} aligned layers. "
                "Make the set with lace_hf.tokenize_corpus(speech, folder, model.codec)."
            )
        try:
            phonemes = np.array(self.tokenizer(str(row["text"] or ""))["input_ids"])
        except ValueError as error:
            raise ValueError(f"{name} has no text to train on. Filter such rows out. {error}") from error
        return {"speaker_id": None, **row, "input_ids": phonemes, "audio_codes": codes, "durations": durations}

    def _reference(self, row: Row, batch: Sequence[Row], rng: np.random.Generator) -> Row | None:
        """Another clip of the speaker. One that the training set lacks may have another in the batch."""
        speaker = row["speaker_id"]
        if rng.random() < self.reference_dropout or not speaker:
            return None
        stored = (self.rows[int(index)] for index in rng.permutation(self.by_speaker.get(speaker, [])))  # type: ignore[index]
        nearby = (batch[index] for index in rng.permutation(len(batch)) if batch[index]["speaker_id"] == speaker)
        for other in itertools.chain(stored, nearby):
            if not np.array_equal(other["audio_codes"], row["audio_codes"]):
                return other
        return None

    def _aligner(self, model: LaceTTSForCausalLM) -> ForcedAligner:
        is_trained = bool(model.name_or_path)
        if self.rows is None and not is_trained:
            raise ValueError(
                "A new model with track_phonemes needs an aligner that is fitted to its training set. "
                "Write LaceTTSCollator(model, rows)."
            )
        some = [] if self.rows is None else list(map(self._with_phonemes, to_learn_from(self.rows, "latents")))
        return ForcedAligner(model, some, "latents", is_trained)
