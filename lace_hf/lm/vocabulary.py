"""Flat ids among the tokens of a text tokenizer, the order of a sequence, and the ids' first embeddings."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional as F
from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase

from ..codec.flat_ids import FlatIds
from ..codec.modeling_lace_codec import LaceCodecModel
from ..quantization.segments import Ints

# Flat ids among the tokens of a text tokenizer, and the order of a sequence.
#
# A sequence is `[bos] [<|lace_voice|> ids] text <|lace_speech|> ids eos`.

_MARKERS = ("<|lace_speech|>", "<|lace_voice|>")
_INSIDE_A_TOKEN = re.compile(r"(?<=<)(?=\|lace_)")


@dataclass(frozen=True)
class Vocabulary:
    """The ids of a tokenizer that has the flat ids from `offset` on, and then the two markers.

    Attributes:
        end: The id that ends the speech. It is the tokenizer's own, so that any server stops there.
    """

    layout: FlatIds
    offset: int
    end: int

    @classmethod
    def add_to(cls, tokenizer: PreTrainedTokenizerBase, layout: FlatIds) -> "Vocabulary":
        """Give the tokenizer the tokens that it lacks, and return where they all lie."""
        if tokenizer.eos_token is None:
            tokenizer.add_special_tokens({"eos_token": "<|lace_end|>"})
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        names = _token_names(layout)
        known = tokenizer.get_vocab()
        if names[0] not in known:
            # They are not special, as a server would leave special tokens out of its answer.
            tokenizer.add_tokens([AddedToken(name, normalized=False, special=False) for name in names])
            known = tokenizer.get_vocab()
        offset = known[names[0]]
        if list(map(known.get, names)) != list(range(offset, offset + len(names))):
            raise ValueError(
                "This tokenizer already has audio tokens for another codec or other options. Load their processor "
                "with AutoProcessor.from_pretrained, or start from the tokenizer of the text model."
            )
        return cls(layout, offset, known[str(tokenizer.eos_token)])

    @property
    def speech_marker(self) -> int:
        """The id after which the speech begins. The flat ids end just before it."""
        return self.offset + len(self.layout)

    @property
    def voice_marker(self) -> int:
        """The id after which a voice prompt begins."""
        return self.speech_marker + 1

    @property
    def added(self) -> slice:
        """All the ids that were added."""
        return slice(self.offset, self.voice_marker + 1)

    def speech(self, ids: Ints) -> Ints:
        """The flat ids of the speech in a model's `(ids,)`, with or without their prompt.

        Of several turns, the last counts. Ids that are not audio are dropped.
        """
        markers = np.flatnonzero(ids == self.speech_marker)
        ends = np.flatnonzero(ids == self.end)
        earlier = np.searchsorted(ends, markers[-1]) if len(markers) else 0
        edges = np.concatenate([[-1], ends, [len(ids)]])
        turn = ids[edges[earlier] + 1 : edges[earlier + 1]]
        own = turn[(turn >= self.offset) & (turn <= self.voice_marker)]
        if len(own) and own[0] == self.voice_marker:
            own = own[np.logical_or.accumulate(own == self.speech_marker)]
        return own[own < self.speech_marker] - self.offset


def text_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids of a text. What looks like a special token or an audio token in it stays text."""
    pieces = tokenizer(_INSIDE_A_TOKEN.split(text), add_special_tokens=False, split_special_tokens=True)
    return [each for piece in pieces["input_ids"] for each in piece]


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The id that begins a sequence, if the tokenizer puts one before a text."""
    return [each for each in tokenizer("")["input_ids"][:1] if each == tokenizer.bos_token_id]


def _token_names(layout: FlatIds) -> list[str]:
    codes = [f"<|lace_{layer}_{code}|>" for layer, code in np.ndindex(layout.num_quantizers, layout.codebook_size)]
    return [*codes, *(f"<|lace_wait_{frames}|>" for frames in range(1, layout.max_duration + 1)), *_MARKERS]


@torch.no_grad()
def add_embeddings(model: PreTrainedModel, vocabulary: Vocabulary, directions: torch.Tensor) -> None:
    """Grow the model's embeddings and its head, and start the added ids from `(added, features)` unit vectors.

    They spread around the mean of the text's vectors as far as those do.
    """
    old_size = vocab_size(model)
    text_size = min(old_size, vocabulary.offset)
    if old_size < vocabulary.added.stop:  # Some models have rows to spare.
        model.resize_token_embeddings(vocabulary.added.stop, mean_resizing=False)
    generator = torch.Generator().manual_seed(0)  # Every process must start alike.
    for weight in _weights(model):
        spread, mean = torch.std_mean(weight[:text_size].float(), 0)
        projection = torch.randn(directions.shape[1], weight.shape[1], generator=generator)
        weight[vocabulary.added] = mean + spread * (directions @ projection).to(weight.device)
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        bias[vocabulary.added] = bias[:text_size].mean()


def vocab_size(model: PreTrainedModel) -> int:
    """The ids that a model has rows for."""
    return len(_weights(model)[0])


def _weights(model: PreTrainedModel) -> list[torch.Tensor]:
    """The embeddings' weight, and the head's unless it is the same."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return list(dict.fromkeys(layer.get_parameter("weight") for layer in layers))


@torch.no_grad()
def codeword_directions(codec: LaceCodecModel, vocabulary: Vocabulary) -> torch.Tensor:
    """`(added, features)` unit vectors. That of a code is its codeword beside its layer, so like sounds start alike."""
    layout = vocabulary.layout
    codes = torch.arange(layout.codebook_size, device=codec.device)
    codewords = torch.stack(
        [
            stack.project_out(codebook.decode(codes)).float().cpu()
            for _, stack in codec.quantizer.first_layers(layout.num_quantizers)
            for codebook in stack.codebooks
        ]
    )
    sounds = F.normalize(codewords - codewords.mean(1, keepdim=True), dim=-1).flatten(0, 1)
    layers = torch.eye(layout.num_quantizers).repeat_interleave(layout.codebook_size, 0)
    others = torch.eye(vocabulary.added.stop - vocabulary.offset - layout.first_wait)
    return F.normalize(torch.block_diag(torch.cat([sounds, layers], -1), others), dim=-1)
