"""Preparing a text model for audio ids: its embeddings, its settings for `generate`, and a check of its batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from ..codec.modeling_lace_codec import LaceCodecModel
from ..quantization.segments import Ints
from .vocabulary import Vocabulary

CUT_OFF = (
    "These rows were cut off in their speech, so the model would never learn to stop. "
    "TRL does that unless you give SFTConfig(max_length=None)."
)
_TRL_MAX_LENGTH = 1024
_LONGEST_WITHOUT_POSITIONS = 8192
# Rows that only pad a vocabulary are all but equal. They spread by less than this fraction of what the text's do.
_PADDING_SPREAD = 0.05


def vocab_size(model: PreTrainedModel) -> int:
    """The ids that a model has rows for."""
    return len(model.get_input_embeddings().weight)  # type: ignore[arg-type]


def check_size(model_size: int, vocabulary: Vocabulary) -> None:
    """Raise unless a model with so many ids has room for the audio's."""
    if model_size < vocabulary.added.stop:
        raise ValueError("This model has no audio ids. Call processor.resize_model(model), and train it.")


def token_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The embeddings by name, and the head unless it has the same weight."""
    embeddings: Any = model.get_input_embeddings()
    head: Any = model.get_output_embeddings()
    layers = [embeddings] if head.weight is embeddings.weight else [embeddings, head]
    return {name: module for name, module in model.named_modules() if module in layers}


@torch.no_grad()
def has_learned_rows(model: PreTrainedModel, vocabulary: Vocabulary) -> bool:
    """Whether a saved model has rows for the audio ids that may have been trained, like a loaded adapter's."""
    if not model.name_or_path or vocab_size(model) < vocabulary.added.stop:
        return False
    vectors = model.get_input_embeddings()(torch.arange(vocabulary.added.stop, device=model.device)).float()
    spreads = [rows.std(0).mean() for rows in vectors.tensor_split([vocabulary.offset])]
    return bool(spreads[1] > _PADDING_SPREAD * spreads[0])


@torch.no_grad()
def add_embeddings(model: PreTrainedModel, vocabulary: Vocabulary, codec: LaceCodecModel, channels: int) -> None:
    """Grow the model's embeddings and its head, and start each added id from its codeword.

    They spread around the mean of the text's vectors as far as those do. Every process starts alike.
    """
    old_size = vocab_size(model)
    text_size = min(old_size, vocabulary.offset)
    if old_size < vocabulary.added.stop:  # Some models have rows to spare.
        model.resize_token_embeddings(vocabulary.added.stop, mean_resizing=False)
    directions = _codeword_directions(codec, vocabulary, channels)
    generator = torch.Generator().manual_seed(0)
    for layer in token_layers(model).values():
        weight = layer.get_parameter("weight")
        spread, mean = torch.std_mean(weight[:text_size].float(), 0)
        projection = torch.randn(directions.shape[1], weight.shape[1], generator=generator)
        weight[vocabulary.added] = mean + spread * (directions @ projection).to(weight.device)
    start_frozen_rows(model, vocabulary, text_size)


@torch.no_grad()
def start_frozen_rows(model: PreTrainedModel, vocabulary: Vocabulary, text_size: int) -> None:
    """Give the text's mean to what an adapter does not store: a head's bias, and Gemma's embeddings for each layer."""
    inner = [each for layer in token_layers(model).values() for each in layer.modules()]
    inner += model.get_output_embeddings().modules()
    others = [each for each in model.modules() if isinstance(each, nn.Embedding) and each not in inner]
    tables = [each.weight for each in others if len(each.weight) == vocab_size(model)]
    tables += [each.bias for each in inner if isinstance(each, nn.Linear) and each.bias is not None]
    for table in tables:
        table[vocabulary.added] = table[:text_size].mean(0)


def _codeword_directions(codec: LaceCodecModel, vocabulary: Vocabulary, channels: int) -> torch.Tensor:
    """`(added, features)` unit vectors. That of a code is its codeword beside its layer, so like sounds start alike."""
    layout = vocabulary.layout
    codes = torch.arange(layout.codebook_size, device=codec.device)
    codewords = torch.stack(
        [
            stack.project_out(codebook.decode(codes)).float().cpu()
            for _, stack in codec.quantizer.first_layers(layout.num_quantizers // channels)
            for codebook in stack.codebooks
        ]
    )
    sounds = F.normalize(codewords - codewords.mean(1, keepdim=True), dim=-1).flatten(0, 1).repeat(channels, 1)
    layers = torch.eye(layout.num_quantizers).repeat_interleave(layout.codebook_size, 0)
    others = torch.eye(vocabulary.added.stop - vocabulary.offset - layout.first_wait)
    return F.normalize(torch.block_diag(torch.cat([sounds, layers], -1), others), dim=-1)


def speech_settings(model: PreTrainedModel, vocabulary: Vocabulary, pad_id: int | None) -> dict[str, Any]:
    """Those of `generate` that go on until the turn ends or the context is full, and that let codes repeat.

    A text model's `top_k` would leave a few dozen of the thousands of codes that could all come next.
    """
    ends = vocabulary.ends
    return {
        "eos_token_id": ends[0] if len(ends) == 1 else ends,
        "pad_token_id": pad_id,
        "max_length": getattr(model.config.get_text_config(), "max_position_embeddings", _LONGEST_WITHOUT_POSITIONS),
        "max_new_tokens": None,
        "repetition_penalty": 1.0,
        "no_repeat_ngram_size": 0,
        "top_k": 0 if model.generation_config.do_sample else None,
    }


def looks_unmapped(ids: Ints, vocabulary: Vocabulary) -> bool:
    """Whether `(ids,)` are a token set's flat ids, which open with a code for each layer, and perhaps padding."""
    layout = vocabulary.layout
    opening = ids[: layout.num_quantizers] // layout.codebook_size
    has_their_opening = len(opening) > 1 and np.array_equal(opening, np.arange(layout.num_quantizers))
    return has_their_opening and len(np.unique(ids[ids >= len(layout)])) <= 1 and vocabulary.speech_marker not in ids


@dataclass(frozen=True)
class BatchCheck:
    """A hook on a model's decoder. Other trainers' collators know nothing of speech, so their batches are checked here.

    Attributes:
        num_positions: Those of a model that has a learned vector for each, and so cannot take any more.
    """

    vocabulary: Vocabulary
    num_positions: int | None

    @classmethod
    def add_to(cls, model: PreTrainedModel, vocabulary: Vocabulary) -> None:
        config = model.config.get_text_config()
        num_positions = None if hasattr(config, "rope_parameters") else getattr(config, "max_position_embeddings", None)
        decoder = model.get_decoder()
        if not hasattr(decoder, "lace_batch_check"):
            decoder.lace_batch_check = cls(vocabulary, num_positions)
            decoder.register_forward_pre_hook(decoder.lace_batch_check, with_kwargs=True)

    def __call__(self, decoder: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        ids = arguments[0] if arguments else keywords.get("input_ids")
        if not decoder.training or ids is None or torch.compiler.is_compiling():
            return
        if self.num_positions and ids.shape[1] > self.num_positions and keywords.get("position_ids") is None:
            raise ValueError(
                f"A sequence has {ids.shape[1]:,} ids, and this model takes {self.num_positions:,}. "
                "Cut the recordings shorter, as `lace tokenize --max-seconds` does."
            )
        rows = ids.numpy(force=True)
        if any(looks_unmapped(row, self.vocabulary) for row in rows):
            raise ValueError(
                "These are a token set's own ids, which would pass for text. Train on rows.map(processor)."
            )
        if rows.shape[1] == _TRL_MAX_LENGTH and any(len(self.vocabulary.open_speech(row)) for row in rows):
            raise ValueError(CUT_OFF)
