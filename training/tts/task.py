"""Training the TTS model on a token set."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import numpy as np
import torch

from lace_hf import LaceCodecModel, LaceTTSForCausalLM, load_codec
from lace_hf.data.token_sets import read_tokens
from lace_hf.tts.generation_lace_tts import generation_config_for
from lace_hf.tts.processing_lace_tts import REFERENCE_SECONDS
from lace_hf.utils.names import check_names

from ..loop.recipe import Recipe
from ..loop.trainer import Task, Validation
from .aligner import Aligner
from .utterances import UtteranceRecipe, Utterances, with_phonemes

_CLIPS_TO_FIT_ALIGNER = 4000
_PROMPT = ("input_ids", "attention_mask", "reference_codes", "reference_durations")


@dataclass
class TTSRecipe(Recipe):
    """A TTS model's recipe.

    Attributes:
        codec: The codec that made the tokens. By default, the one that their record names.
        token_options: Options that the tokens must have been made with.
        config: Fields of `LaceTTSConfig`.
        generation: Fields of `Sampling`, to save with the model.
    """

    codec: str | None = None
    token_options: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    data: UtteranceRecipe = field(default_factory=UtteranceRecipe)


class TTSTask(Task):
    """The TTS model and its utterances."""

    def __init__(self, recipe: TTSRecipe) -> None:
        super().__init__()
        rows, record = read_tokens(recipe.data.tokens)
        self.model = LaceTTSForCausalLM.from_codec(_codec_of(record, recipe), **recipe.config)
        self.model.generation_config = generation_config_for(**recipe.generation)
        self.dataset_id = record["data"]["hub_id"]

        training, validation = self._split(self._usable(rows, recipe), record, recipe)
        frames = round(REFERENCE_SECONDS * self.model.config.codec_config.frame_rate)
        if recipe.data.default_speaker is not None:
            check_names([recipe.data.default_speaker], set(training["speaker_id"]), "default_speaker")
        aligner = self._aligner(training) if self.model.config.track_phonemes else None
        self.utterances = Utterances(training, recipe.data, frames, recipe.seed, aligner)
        self.held_out = Utterances(validation, recipe.data, frames, 0, aligner) if len(validation) else None

    def batches(self, first: int, rank: int, world_size: int) -> Iterator[dict[str, Any]]:
        return self.utterances.batches(first, rank, world_size)

    def forward(self, batch: dict[str, Any], step: int) -> dict[str, torch.Tensor]:
        output = self.model(**batch, labels=batch["audio_codes"])
        return {name: value.detach() for name, value in _losses(output).items()} | {"loss": output.loss}

    def parameter_groups(self) -> list[list[torch.nn.Parameter]]:
        return [[parameter for parameter in self.model.parameters() if parameter.requires_grad]]

    def validate(self) -> Validation:
        sampling_rate = self.model.config.codec_config.sampling_rate
        if self.held_out is None:
            return Validation({}, {}, sampling_rate)
        figures, weights = defaultdict(list), []
        for number in range(len(self.held_out.groups)):
            batch = {name: value.to(self.model.device) for name, value in self.held_out[number].items()}
            output = self.model(**batch, labels=batch["audio_codes"])
            weights.append(int(batch["durations"].count_nonzero()))
            for name, value in _losses(output).items():
                figures[name].append(float(value))
        prompt: dict[str, Any] = {name: batch[name][:1] for name in _PROMPT}
        spoken = self.model.generate(**prompt, seed=0)
        metrics = {name: fmean(values, weights) for name, values in figures.items()}
        return Validation(metrics, {"spoken": spoken["audio"][0].cpu().numpy()}, sampling_rate)

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(folder)

    def _usable(self, rows: datasets.Dataset, recipe: TTSRecipe) -> datasets.Dataset:
        config = self.model.config
        max_samples = recipe.data.max_seconds * config.codec_config.sampling_rate
        return with_phonemes(rows, config.processor().tokenizer, config.max_phonemes, max_samples)

    def _aligner(self, rows: datasets.Dataset) -> Aligner:
        some = rows.with_format("numpy").select(range(0, len(rows), -(-len(rows) // _CLIPS_TO_FIT_ALIGNER)))
        pairs = [(row["input_ids"], row["audio_codes"]) for row in some]
        return Aligner.fit(pairs, 1 + len(self.model.config.symbols), self.model.end_token)

    def _split(
        self, rows: datasets.Dataset, record: dict[str, Any], recipe: TTSRecipe
    ) -> tuple[datasets.Dataset, datasets.Dataset]:
        count = recipe.data.validation_clips
        if recipe.data.validation_tokens is None:
            # Clips lie in the order of their speakers, so a run of them can serve as each other's references.
            first = len(rows) - min(count, len(rows) // 10)
            return rows.select(range(first)), rows.select(np.arange(first, len(rows)))
        others, other_record = read_tokens(recipe.data.validation_tokens)
        if any(other_record[key] != record[key] for key in ("fingerprint", "options", "aligned")):
            raise ValueError("data.validation_tokens were made with another codec or other options than data.tokens.")
        others = self._usable(others, recipe)
        return rows, others.select(np.arange(min(count, len(others))))


def _losses(output: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in output.items() if name.endswith("loss")}


def _codec_of(record: dict[str, Any], recipe: TTSRecipe) -> LaceCodecModel:
    """The codec that made the tokens, with their options as its defaults."""
    tokens, options = recipe.data.tokens, record["options"]
    if not record["aligned"]:
        raise ValueError(f"The tokens in {tokens} are not aligned. Run `lace tokenize` without --no-align.")
    check_names(recipe.token_options, options, "token option")
    for name, wanted in recipe.token_options.items():
        if options[name] != wanted:
            raise ValueError(
                f"This recipe needs tokens with {name}={wanted}, but those in {tokens} have {options[name]}."
            )
    if not (name := recipe.codec or record["codec"]):
        raise ValueError(f"The tokens in {tokens} were made with a local codec. Name its folder with codec=FOLDER.")
    codec = load_codec(name)
    if record["fingerprint"] not in codec.fingerprints():
        raise ValueError(f"The tokens in {tokens} were made with another codec than {name}: their fingerprints differ.")
    codec.config.update({**options, "base_model": codec.origin.partition("@")[0] or codec.config.base_model})
    return codec
