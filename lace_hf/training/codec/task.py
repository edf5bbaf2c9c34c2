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
from ...codec.configuration_lace_codec import LaceCodecConfig
from ...data.speech import hub_id_of
from ...quantization.losses import QuantizerSample
from ...quantization.options import SIMILARITY_SEGMENTERS, Options, Overrides
from ..checksums import speech_checksums
from ..record import Revisions
from ..trainer import Task, Validation, learning_rate
from .crops import crop_batches
from .losses import MelLoss, Teacher
from .model import build_adversary, build_codec, freeze
from .recipe import MODEL_TERMS, CodecRecipe, SamplingRecipe
from .splits import load_splits, validation_audio

_LOGGED_CLIPS = 4
# The longest window of any loss or discriminator.
_SHORTEST_CROP = 2048


class CodecTask(Task):
    """The codec, its objective and its discriminator. Both sides learn from the same forward pass."""

    def __init__(self, recipe: CodecRecipe) -> None:
        super().__init__()
        revisions = Revisions.of_run(recipe.output_dir)
        self.revisions = revisions
        self.recipe = recipe
        self.codec = build_codec(recipe, revisions)
        config = self.codec.config
        freeze(self.codec, recipe.freeze)
        torch.set_float32_matmul_precision(recipe.matmul_precision)
        if round(recipe.data.seconds * config.sampling_rate) < _SHORTEST_CROP:
            raise ValueError(f"data.seconds must cover at least {_SHORTEST_CROP} samples.")
        self.first_codebook_decay = config.codebook_decay
        self.sampler = _Sampler(recipe.draw, config)
        self.teacher = Teacher(self.codec) if recipe.losses.get("teacher_loss") else None
        self.mel_loss = MelLoss(config.sampling_rate)
        self.adversary = build_adversary(recipe, revisions) if recipe.discriminator.name else None

        other = recipe.data.validation_source
        source = revisions.speech(recipe.data.source)
        data = replace(recipe.data, source=source, validation_source=other and revisions.speech(other))
        corpus, self.speech, rows = load_splits(data)
        self.checksums = speech_checksums(corpus)
        self.validation_clips = list(validation_audio(rows, config.sampling_rate))
        self.dataset_id = hub_id_of(recipe.data.source)

    def batches(self, first: int, rank: int, world_size: int) -> Iterator[dict[str, Any]]:
        recipe = self.recipe
        sampling_rate = self.codec.config.sampling_rate
        for crops in crop_batches(self.speech, recipe.data, sampling_rate, recipe.seed, first, rank, world_size):
            yield {"input_values": crops}

    def forward(self, batch: dict[str, Any], step: int) -> dict[str, torch.Tensor]:
        weights = self.recipe.losses
        if self.recipe.final_codebook_decay is not None:
            self.codec.config.codebook_decay = self._codebook_decay(step, self.recipe.final_codebook_decay)
        options, rates, depths = self.sampler(len(batch["input_values"]))
        output = self.codec(batch["input_values"], draw=QuantizerSample(rates, depths), options=options)
        audio = batch["input_values"][:, 0]
        decoded = output.audio_values[:, 0]

        terms = {name: output[name] for name in MODEL_TERMS}
        num_layers = self.sampler.num_layers if self.recipe.draw.depth_per_item else int(depths[0])
        for name in ("commitment_loss", "codebook_loss"):
            terms[name] = terms[name] / num_layers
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
        options = self.codec.config.options()
        figures = defaultdict(list)
        audio = {}
        for index, clip in enumerate(self.validation_clips):
            samples = torch.from_numpy(clip).to(self.codec.device)[None]
            output = self.codec(samples[None], options=options)
            figures["reconstruction_loss"].append(float(output.reconstruction_loss))
            figures["quantization_error"].append(float(output.quantization_error))
            figures["bitrate"].append(self.codec.bitrate(output))
            if len(clip) >= _SHORTEST_CROP:
                figures["mel_loss"].append(float(self.mel_loss(output.audio_values[0], samples)))
            if index < _LOGGED_CLIPS:
                audio[f"original/{index}"] = clip
                audio[f"decoded/{index}"] = output.audio_values[0, 0].cpu().numpy()
        metrics = {name: fmean(values) for name, values in figures.items()}
        return Validation(metrics, audio, self.codec.config.sampling_rate)

    def export(self, folder: Path) -> None:
        config = self.codec.config.changed(codebook_decay=self.first_codebook_decay)
        codec = copy.copy(self.codec)
        codec.config = config
        if self.recipe.table_row and config.segmenter in SIMILARITY_SEGMENTERS and config.threshold is None:
            mean_rate = fmean(config.options().rates)
            config.threshold = calibrate_threshold(codec, self.validation_clips, mean_rate).threshold
        codec.save_pretrained(folder)

    def _codebook_decay(self, step: int, final: float) -> float:
        """Codebooks must move fast while the encoder does. At the end, a long average makes them more exact."""
        optimizer = self.recipe.optimizer
        pace = learning_rate(optimizer, max(step, optimizer.warmup_steps), self.recipe.steps) / optimizer.learning_rate
        return round(final + pace * (self.first_codebook_decay - final), 6)


class _Sampler:
    """Samples each step's rates or rate penalty, and its depths for quantizer dropout."""

    def __init__(self, recipe: SamplingRecipe, config: LaceCodecConfig) -> None:
        self.recipe = recipe
        overrides: Overrides = {}
        if recipe.rates is not None:
            # Sampled rates replace the config's control, and then every layer trains, not only the default depth.
            overrides = {"compression_rate": 1.0, "num_quantizers": config.num_codebooks}
        self.num_layers = config.options(**overrides).num_quantizers
        self.with_rates = self._options_by_depth(config, overrides)
        self.with_penalty = {}
        if recipe.price_share:
            # Each step puts its own penalty in place of this one.
            overrides = {"threshold": 1.0, "num_quantizers": self.num_layers, "beam_size": 1}
            self.with_penalty = self._options_by_depth(config, overrides)

    def __call__(self, batch_size: int) -> tuple[Options, np.ndarray | None, np.ndarray]:
        """A step's options, its `(layers, batch)` rates if it has any, and its `(batch,)` depths."""
        recipe = self.recipe
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        choices = recipe.depths or range(1, self.num_layers + 1)
        depths = rng.choice(choices, batch_size if recipe.depth_per_item else 1)
        depths = np.resize(depths, batch_size).clip(max=self.num_layers)
        deepest = int(depths.max())

        penalty = self._penalty()
        if penalty is not None:
            return replace(self.with_penalty[deepest], threshold=penalty), None, depths
        rates = None
        if recipe.rates is not None:
            rates = rng.uniform(recipe.rates[0], recipe.rates[1], (self.num_layers, batch_size))
        return self.with_rates[deepest], rates, depths

    def _penalty(self) -> float | None:
        recipe = self.recipe
        if not recipe.price_share or recipe.prices is None or torch.rand(()) >= recipe.price_share:
            return None
        lowest, highest = recipe.prices
        return lowest * (highest / lowest) ** float(torch.rand(()))

    def _options_by_depth(self, config: LaceCodecConfig, overrides: Overrides) -> dict[int, Options]:
        """The options for each number of layers that the deepest item of a batch may have."""
        depths = range(1, self.num_layers + 1)
        if self.recipe.every_layer:
            return dict.fromkeys(depths, config.options(**overrides))
        return {depth: config.options(**overrides | {"num_quantizers": depth}) for depth in depths}
