"""What the codec's `decode` and `forward` return, and what to write in place of other codecs' names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from transformers.utils import ModelOutput

DECODE_LINE = "codec.decode(**tokens), or for plain codes, codec.decode(**lace_hf.from_codes(audio_codes))"

HINTS = {
    "audio_codes": f"To decode codes, write {DECODE_LINE}.",
    "padding_mask": f"The tokens carry their lengths, so decode takes no padding_mask. Write {DECODE_LINE}.",
    "quantized_representation": "Write latents = codec.dequantize(tokens), and then codec.decode_latents(latents).",
    "projected_latents": "For the latents before the quantizer, write codec.encode_latents(**inputs).",
    **dict.fromkeys(
        ["use_streaming", "padding_cache", "encoder_cache", "encoder_past_key_values"],
        "To encode in pieces, write encoder = codec.live_encoder(), and then encoder.push(samples).",
    ),
    **dict.fromkeys(
        ["decoder_cache", "decoder_past_key_values"],
        "To decode in pieces, write decoder = codec.live_decoder(), and then decoder.push(tokens).",
    ),
    **dict.fromkeys(
        ["output_hidden_states", "hidden_states", "output_attentions", "attentions"],
        "The codec gives no inner states but its latents. Write codec.encode_latents(**inputs).",
    ),
    "attention_mask": "The mask of the samples is called padding_mask.",
    "labels": "The audio is its own target, so the loss needs no labels. Leave them out.",
}


def refuse_foreign(names: Iterable[str]) -> None:
    """Raise if one of these keywords is that of another codec."""
    for name in names:
        if name in HINTS:
            raise ValueError(f"{name} is not a keyword here. {HINTS[name]}")


def own_names(options: dict[str, Any]) -> dict[str, Any]:
    """The options of a call, with DAC's name for the depth changed to ours."""
    refuse_foreign(options)
    options = dict(options)
    if (depth := options.pop("n_quantizers", None)) is not None:
        if options.get("num_quantizers") not in (None, depth):
            raise ValueError("n_quantizers is another name for num_quantizers. Give only one of them.")
        options["num_quantizers"] = depth
    return options


class ExplainsForeignNames:
    """A part of a model's output, whose missing attributes say what to write."""

    if not TYPE_CHECKING:  # mypy would take any name for an attribute.

        def __getattr__(self, name: str) -> None:
            raise AttributeError(f"{type(self).__name__} has no {name}. {HINTS.get(name, '')}".strip())


@dataclass
class LaceDecoderOutput(ModelOutput):
    """The output of `LaceCodecModel.decode`.

    Attributes:
        audio_values: `(batch, 1, samples)` float32. Each item has exactly its own length, then zeros.
        audio_lengths: `(batch,)` int64, in samples.
    """

    audio_values: torch.Tensor
    audio_lengths: torch.Tensor = None  # type: ignore[assignment]


@dataclass
class LaceCodecOutput(ExplainsForeignNames, ModelOutput):
    """The output of `LaceCodecModel.forward`. The losses are scalars.

    Attributes:
        loss: The backbone's weighted sum of the four terms below. It has no adversarial part.
        audio_values, audio_lengths: As in `LaceDecoderOutput`.
        audio_codes, durations, audio_scales: As in `LaceTokens`.
        reconstruction_loss: The backbone's distance between `audio_values` and the input.
        commitment_loss, codebook_loss: Mean squared distances between segment means and their codewords, summed over
            layers. The first moves the encoder, and the second moves codebooks that learn by gradient.
        quantization_error: The mean square of the residual after the last layer.
        latents: In training mode, `(batch, frames, latent_size)` from the encoder, not quantized.
        quantized: In training mode, the same as the decoder gets them.
        predictions: In eval mode, the audio and the tokens as `Trainer.predict` can join them, with time as the second
            axis: `(batch, samples)` `audio_values`, `(batch, segments, layers)` `audio_codes` and `durations`,
            `audio_lengths`, and under `normalize` always `audio_scales`.
    """

    loss: torch.Tensor | None = None
    audio_values: torch.Tensor | None = None
    audio_lengths: torch.Tensor | None = None
    audio_codes: torch.Tensor | None = None
    durations: torch.Tensor | None = None
    reconstruction_loss: torch.Tensor | None = None
    commitment_loss: torch.Tensor | None = None
    codebook_loss: torch.Tensor | None = None
    quantization_error: torch.Tensor | None = None
    latents: torch.Tensor | None = None
    quantized: torch.Tensor | None = None
    audio_scales: torch.Tensor | None = None
    predictions: dict[str, torch.Tensor] | None = None
