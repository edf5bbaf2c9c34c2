"""Tuning a voice's own copy of the codec's decoder, on its speakers and on the tokens that the model predicts."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ...codec.modeling_lace_codec import LaceCodecModel
from ...quantization.segments import expand
from ...tts.sequences import undo_delay


@dataclass
class DecoderRecipe:
    """How the decoder is tuned. That needs the audio, in `data.source`, and a codec with the spectral backbone.

    Attributes:
        crops: How many crops of a batch's audio it learns from in each step. With 0 it stays as it is.
        seconds: The length of each.
        predicted: The fraction of the crops whose deeper layers are the model's own predictions, as in generation.
        alone: Whether the language model stays as it is.
    """

    crops: int = 0
    seconds: float = 1.0
    predicted: float = 0.25
    alone: bool = False

    def __post_init__(self) -> None:
        fewest_crops = 1 if self.alone else 0
        if self.crops < fewest_crops or self.seconds <= 0 or not 0 <= self.predicted <= 1:
            raise ValueError("decoder.crops and decoder.seconds must be positive, and decoder.predicted from 0 to 1.")


class DecoderTuner(nn.Module):
    """Holds the copy that learns. The codec inside a TTS model is always frozen."""

    def __init__(self, codec: LaceCodecModel, recipe: DecoderRecipe) -> None:
        super().__init__()
        if codec.config.backbone_type != "spectral":
            raise ValueError("Only a spectral codec's decoder can be tuned beside a voice. Set decoder.crops=0.")
        self.recipe = recipe
        self.hop_length = codec.config.hop_length
        self.frames = max(round(recipe.seconds * codec.config.frame_rate), 1)
        self.backbone = copy.deepcopy(codec.backbone).requires_grad_(False)
        self.backbone.decoder_module().requires_grad_(True)

    def forward(self, batch: dict[str, Any], audio: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The reconstruction loss, given a batch's `(batch, samples)` audio and the model's logits for its codes."""
        codes = batch["audio_codes"]
        durations = batch["durations"]
        predictions = undo_delay(logits[..., :-1].argmax(-1).mT, durations[:, 0].count_nonzero(-1))
        true = expand(codes, durations)
        predicted = expand(predictions, durations)
        lengths = durations[:, 0].sum(-1).cpu()
        frames = min(self.frames, int(lengths.min()))
        samples = F.pad(audio, (0, self.hop_length)).unfold(1, self.hop_length, self.hop_length)

        crops = []
        targets = []
        for item in torch.multinomial(lengths.float(), self.recipe.crops, replacement=True).tolist():
            start = _sample_start(int(lengths[item]), frames)
            depth = self._sample_true_layers(codes.shape[1])
            crops.append(torch.cat([true[item, :depth], predicted[item, depth:]])[:, start : start + frames])
            targets.append(samples[item, start : start + frames].flatten())
        latents = self.backbone.quantizer.decode(torch.cat(crops, -1)).unflatten(0, (len(crops), frames))
        return self.backbone.reconstruct(latents, torch.stack(targets))[1]

    def copy_into(self, codec: LaceCodecModel) -> None:
        """Give a codec the decoder as it is now. Its tokens and their fingerprint stay."""
        codec.backbone.decoder_module().load_state_dict(self.backbone.decoder_module().state_dict())

    def _sample_true_layers(self, num_layers: int) -> int:
        """The first half of the layers say which sound it is, so there only the true codes fit the audio."""
        if torch.rand(()) < self.recipe.predicted:
            return int(torch.randint(-(-num_layers // 2), num_layers + 1, ()))
        return num_layers


def _sample_start(length: int, frames: int) -> int:
    """The first frame of a crop. Sampling past the ends keeps the silences there from being rare."""
    start = int(torch.randint(-frames // 4, length, ()))
    return min(max(start, 0), length - frames)
