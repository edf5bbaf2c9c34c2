"""Training a codec with LACE in the loop."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ...codec.calibration import calibrate_threshold
from ...data.speech import hub_id_of
from ...quantization.losses import QuantizerSample
from ...quantization.options import SIMILARITY_SEGMENTERS, Overrides
from ..record import Revisions, speech_checksums
from ..trainer import Task, Validation, learning_rate
from .crops import crop_batches
from .losses import MelLoss, Teacher
from .model import build_adversary, build_codec, freeze
from .recipe import MODEL_TERMS, CodecRecipe
from .splits import load_splits, validation_audio

_LOGGED_CLIPS = 4
# The longest window of any loss or discriminator.
_SHORTEST_CROP = 2048


class CodecTask(Task):
    """The codec, its objective and its discriminator. Both sides learn from the same forward pass."""

    def __init__(self, recipe: CodecRecipe) -> None:
        super().__init__()
        self.revisions = revisions = Revisions.of_run(recipe.output_dir)
        self.recipe, self.codec = recipe, build_codec(recipe, revisions)
        config = self.codec.config
        freeze(self.codec, recipe.freeze)
        torch.set_float32_matmul_precision(recipe.matmul_precision)
        if round(recipe.data.seconds * config.sampling_rate) < _SHORTEST_CROP:
            raise ValueError(f"data.seconds must cover at least {_SHORTEST_CROP} samples.")
        self.first_codebook_decay = config.codebook_decay
        # Sampled rates replace the config's rate or threshold, and then every layer trains, not only the default depth.
        everything: Overrides = {"compression_rate": 1.0, "num_quantizers": config.num_codebooks}
        self.options: Overrides = {} if recipe.draw.rates is None else everything
        self.num_layers = config.options(**self.options).num_quantizers
        self.teacher = Teacher(self.codec) if recipe.losses.get("teacher_loss") else None
        self.mel_loss = MelLoss(config.sampling_rate)
        self.adversary = build_adversary(recipe, revisions) if recipe.discriminator.name else None
        source, other = recipe.data.source, recipe.data.validation_source
        data = replace(
            recipe.data, source=revisions.speech(source), validation_source=other and revisions.speech(other)
        )
        corpus, self.speech, rows = load_splits(data)
        self.checksums = speech_checksums(corpus)
        self.validation_clips = list(validation_audio(rows, config.sampling_rate))
        self.dataset_id = hub_id_of(recipe.data.source)

    def batches(self, first: int, rank: int, world_size: int) -> Iterator[dict[str, Any]]:
        recipe, sampling_rate = self.recipe, self.codec.config.sampling_rate
        for crops in crop_batches(self.speech, recipe.data, sampling_rate, recipe.seed, first, rank, world_size):
            yield {"input_values": crops}

    def forward(self, batch: dict[str, Any], step: int) -> dict[str, torch.Tensor]:
        weights = self.recipe.losses
        if self.recipe.final_codebook_decay is not None:
            self.codec.config.codebook_decay = self._codebook_decay(step, self.recipe.final_codebook_decay)
        rates, depths = self._sample_rates_and_depths(len(batch["input_values"]))
        options = self.options.copy()
        if (penalty := self._sample_penalty()) is not None:
            rates, options = None, {"threshold": penalty, "num_quantizers": self.num_layers, "beam_size": 1}
        if not self.recipe.draw.every_layer:
            options["num_quantizers"] = int(depths.max())
        output = self.codec(batch["input_values"], draw=QuantizerSample(rates, depths), **options)
        audio, decoded = batch["input_values"][:, 0], output.audio_values[:, 0]

        terms = {name: output[name] for name in MODEL_TERMS}
        for name in ("commitment_loss", "codebook_loss"):
            terms[name] = terms[name] / (self.num_layers if self.recipe.draw.depth_per_item else int(depths[0]))
        if weights.get("mel_loss"):
            terms["mel_loss"] = self.mel_loss(decoded, audio)
        if weights.get("unquantized_mel_loss"):
            padded = torch.nn.functional.pad(audio, (0, -audio.shape[-1] % self.codec.config.hop_length))
            unquantized, _ = self.codec.backbone.reconstruct(output.latents, padded)
            terms["unquantized_mel_loss"] = self.mel_loss(unquantized[:, : audio.shape[-1]], audio)
        if self.teacher is not None:
            features = self.codec.backbone.decoder_features(output.quantized)
            terms["teacher_loss"] = self.teacher.loss(features, output.latents, depths)
        if self.adversary is not None:
            terms |= self.adversary(decoded, audio, step)

        terms["generator_loss"] = sum(weights[name] * terms[name] for name in terms if weights.get(name))
        loss = terms["generator_loss"] + terms.get("discriminator_loss", 0)
        return {name: term.detach() for name, term in terms.items()} | {"loss": loss}

    def parameter_groups(self) -> list[list[torch.nn.Parameter]]:
        sides = [side for side in (self.codec, self.adversary) if side is not None]
        return [[weight for weight in side.parameters() if weight.requires_grad] for side in sides]

    def validate(self) -> Validation:
        figures, audio = defaultdict(list), dict[str, np.ndarray]()
        for index, clip in enumerate(self.validation_clips):
            samples = torch.from_numpy(clip).to(self.codec.device)[None]
            output = self.codec(samples[None])
            figures["reconstruction_loss"].append(float(output.reconstruction_loss))
            figures["quantization_error"].append(float(output.quantization_error))
            figures["bitrate"].append(self.codec.bitrate(output))
            if len(clip) >= _SHORTEST_CROP:
                figures["mel_loss"].append(float(self.mel_loss(output.audio_values[0], samples)))
            if index < _LOGGED_CLIPS:
                audio |= {f"original/{index}": clip, f"decoded/{index}": output.audio_values[0, 0].cpu().numpy()}
        metrics = {name: fmean(values) for name, values in figures.items()}
        return Validation(metrics, audio, self.codec.config.sampling_rate)

    def export(self, folder: Path) -> None:
        codec = copy.copy(self.codec)
        codec.config = config = self.codec.config.changed(codebook_decay=self.first_codebook_decay)
        if self.recipe.table_row and config.segmenter in SIMILARITY_SEGMENTERS and config.threshold is None:
            config.threshold = calibrate_threshold(
                codec, self.validation_clips, fmean(config.options().rates)
            ).threshold
        codec.save_pretrained(folder)

    def _sample_rates_and_depths(self, batch_size: int) -> tuple[np.ndarray | None, np.ndarray]:
        recipe, rng = self.recipe.draw, np.random.default_rng(int(torch.randint(2**62, ())))
        depths = rng.choice(recipe.depths or range(1, self.num_layers + 1), batch_size if recipe.depth_per_item else 1)
        shape = (self.num_layers, batch_size)
        rates = None if recipe.rates is None else rng.uniform(recipe.rates[0], recipe.rates[1], shape)
        return rates, np.resize(depths, batch_size).clip(max=self.num_layers)

    def _sample_penalty(self) -> float | None:
        recipe = self.recipe.draw
        if not recipe.price_share or recipe.prices is None or torch.rand(()) >= recipe.price_share:
            return None
        lowest, highest = recipe.prices
        return lowest * (highest / lowest) ** float(torch.rand(()))

    def _codebook_decay(self, step: int, final: float) -> float:
        """Codebooks must move fast while the encoder does. At the end, a long average makes them more exact."""
        optimizer = self.recipe.optimizer
        pace = learning_rate(optimizer, max(step, optimizer.warmup_steps), self.recipe.steps) / optimizer.learning_rate
        return round(final + pace * (self.first_codebook_decay - final), 6)
