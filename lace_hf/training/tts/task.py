"""Training the TTS model on a token set."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import numpy as np
import torch

from ...data.token_sets import read_tokens
from ...tts.modeling_lace_tts import LaceTTSForCausalLM
from ...tts.processing_lace_tts import REFERENCE_SECONDS
from ...utils import check_names
from ..checksums import utterance_checksums
from ..record import Revisions
from ..trainer import Task, Validation
from .aligner import ForcedAligner, to_learn_from
from .decoder_tuning import DecoderTuner
from .model import check_fit, start_of
from .recipe import TTSRecipe
from .utterances import Utterances, at_speeds, with_phonemes

_PROMPT = ("input_ids", "attention_mask", "reference_codes", "reference_durations")


class TTSTask(Task):
    """The TTS model and its utterances, and perhaps its codec's decoder. A `limit` takes only the first clips."""

    def __init__(self, recipe: TTSRecipe, limit: int | None = None) -> None:
        super().__init__()
        revisions = Revisions.of_run(recipe.output_dir)
        self.revisions = revisions
        self.model, rows, self.dataset_id = start_of(recipe, revisions, limit)
        config = self.model.config
        data = recipe.data
        self.checksums = utterance_checksums(rows, with_tokens=bool(data.tokens))
        self.tuner = DecoderTuner(self.model.codec, recipe.decoder) if recipe.decoder.crops else None
        if recipe.decoder.alone:
            self.model.requires_grad_(False)
        if recipe.freeze_text:
            self.model.get_input_embeddings().requires_grad_(False)
            if self.model.tracker is not None:
                self.model.tracker.requires_grad_(False)

        training, validation = self._split(self._usable(rows, recipe), recipe)
        if data.speeds:
            training = at_speeds(training, data.speeds, self.model.codec)
        frames = round(REFERENCE_SECONDS * config.codec_config.frame_rate)
        if data.default_speaker is not None:
            check_names([data.default_speaker], set(training["speaker_id"]), "default_speaker")
        align = None
        if config.track_phonemes:
            some = list(to_learn_from(training, data.align_by))
            align = ForcedAligner(self.model, some, data.align_by, is_trained=bool(recipe.model or recipe.grow_from))
        audio_rate = config.codec_config.sampling_rate if self.tuner else None
        self.utterances = Utterances(training, data, frames, recipe.seed, align, audio_rate)
        self.held_out = Utterances(validation, data, frames, 0, align) if len(validation) else None

    def batches(self, first: int, rank: int, world_size: int) -> Iterator[dict[str, Any]]:
        return self.utterances.batches(first, rank, world_size)

    def forward(self, batch: dict[str, Any], step: int) -> dict[str, torch.Tensor]:
        inputs = {name: value for name, value in batch.items() if name != "audio"}
        output = self.model(**inputs, labels=batch["audio_codes"])
        terms = _losses(output)
        if self.tuner is not None:
            terms["decoder_loss"] = self.tuner(inputs, batch["audio"], output.logits.detach())
        loss = output.loss + terms.get("decoder_loss", 0)
        return {name: term.detach() for name, term in terms.items()} | {"loss": loss}

    def parameter_groups(self) -> list[list[torch.nn.Parameter]]:
        groups = ([weight for weight in part.parameters() if weight.requires_grad] for part in self.children())
        return [group for group in groups if group]

    def validate(self) -> Validation:
        sampling_rate = self.model.config.codec_config.sampling_rate
        if self.held_out is None:
            return Validation({}, {}, sampling_rate)
        figures = defaultdict(list)
        weights = []
        for number in range(len(self.held_out.groups)):
            batch = {name: value.to(self.model.device) for name, value in self.held_out[number].items()}
            output = self.model(**batch, labels=batch["audio_codes"])
            weights.append(int(batch["durations"].count_nonzero()))
            for name, value in _losses(output).items():
                figures[name].append(float(value))
        prompt: dict[str, Any] = {name: batch[name][:1] for name in _PROMPT}
        spoken = self._speaking_model().generate(**prompt, seed=0)
        metrics = {name: fmean(values, weights) for name, values in figures.items()}
        return Validation(metrics, {"spoken": spoken["audio"][0].cpu().numpy()}, sampling_rate)

    def export(self, folder: Path) -> None:
        self._speaking_model().save_pretrained(folder)

    def _speaking_model(self) -> LaceTTSForCausalLM:
        if self.tuner is None:
            return self.model
        model = copy.deepcopy(self.model)
        self.tuner.copy_into(model.codec)
        return model

    def _usable(self, rows: datasets.Dataset, recipe: TTSRecipe) -> datasets.Dataset:
        config = self.model.config
        max_samples = recipe.data.max_seconds * config.codec_config.sampling_rate
        return with_phonemes(rows, config.processor().tokenizer, config.max_phonemes, max_samples)

    def _split(self, rows: datasets.Dataset, recipe: TTSRecipe) -> tuple[datasets.Dataset, datasets.Dataset]:
        count = recipe.data.validation_clips
        if recipe.data.validation_tokens is None:
            # Clips lie in the order of their speakers, so a run of them can serve as each other's references.
            first = len(rows) - min(count, len(rows) // 10)
            return rows.select(range(first)), rows.select(np.arange(first, len(rows)))
        others, record = read_tokens(recipe.data.validation_tokens)
        check_fit(record, self.model, recipe.data.validation_tokens)
        others = self._usable(others, recipe)
        return rows, others.select(np.arange(min(count, len(others))))


def _losses(output: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in output.items() if name.endswith("loss")}
