"""A codec's decoder, from frame codes to audio, as an ONNX graph. docs/reference/onnx.md describes the files."""

import copy
import json
import math
import os
import textwrap
from collections.abc import Hashable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from tqdm.auto import tqdm

from ..atomic import atomic_folder
from ..backbones.base import Backbone, StreamingState
from ..backbones.spectral.backbone import SpectralBackbone
from ..codec.configuration_lace_codec import LaceCodecConfig
from ..codec.modeling_lace_codec import LaceCodecModel
from ..devices import open_graph
from ..hub.card import credit_text
from ..hub.credits import credits_of
from ..quantization.options import check_count
from .graph import check_extra, write_graph
from .stand_ins import replace_encodec_layers, replace_phase_search, translations

GRAPH_NAME = "decoder.onnx"
DESCRIPTION_NAME = "decoder.json"
FORMAT_VERSION = 1
# The largest error, as a fraction of the audio's peak. Rounding alone gives a hundredth of the first. In the spectral
# backbone, it can also move a peak that a phase comes from.
_TOLERANCE = 1e-3
_SPECTRAL_TOLERANCE = 0.05
_FLOAT16_TOLERANCE = 0.02

State = dict[str, torch.Tensor]


def export_decoder(
    codec: LaceCodecModel,
    folder: str | os.PathLike[str],
    exact: bool = True,
    *,
    num_quantizers: int | None = None,
    float16: bool = False,
) -> None:
    """Write `decoder.onnx` and `decoder.json` into `folder`, which must be new or empty.

    The graph takes `(batch, layers, frames)` int64 codes, one for each frame, and gives `(batch, frames * hop_length)`
    float32 samples. Mimi's also takes and gives its streaming state. The graph is kept only if ONNX Runtime gives the
    audio that torch does.

    Args:
        exact: False allows the spectral backbone, whose graph finds another phase than `codec.decode` does. Its audio
            sounds alike, but has other samples.
        num_quantizers: Keep only so many of the first layers. The graph then refuses tokens that have more.
        float16: Store the weights in half the space. The graph still computes in float32.

    Raises:
        ValueError: The backbone's decoder cannot be a graph.
    """
    check_extra()
    config = codec.config
    depth = config.num_codebooks if num_quantizers is None else num_quantizers
    check_count("num_quantizers", depth, config.num_codebooks)
    backbone = copy.deepcopy(codec.backbone).to("cpu", torch.float32).eval()
    if isinstance(backbone, SpectralBackbone):
        if exact:
            raise ValueError(
                "The spectral backbone of lace-mini and lace-small cannot be exported exactly, as no graph can hold "
                "its search for a phase. For one that sounds alike, call lace_hf.export.export_decoder(exact=False)."
            )
        replace_phase_search(backbone, config)
    with atomic_folder(folder) as partial, tqdm(desc="Exporting the decoder", total=2, leave=False) as progress:
        try:
            state = _write(_Decoder(copy.deepcopy(backbone), config, depth), partial / GRAPH_NAME, float16)
            progress.update()
            _check(partial / GRAPH_NAME, state, backbone, config, depth, float16)
        except OSError:
            raise
        except Exception as error:  # Those of the exporter and of ONNX Runtime have no other base in common.
            cause = textwrap.shorten(str(error.__cause__ or error), 400)
            raise ValueError(f"The {config.backbone_type} backbone's decoder cannot be exported: {cause}") from error
        description = json.dumps(_describe(codec, state) | {"num_codebooks": depth}, indent=2)
        (partial / DESCRIPTION_NAME).write_text(description + "\n", encoding="utf-8")


class _Decoder(nn.Module):
    """Codes and the tensors of the state, to audio and those of the next state."""

    def __init__(self, backbone: Backbone, config: LaceCodecConfig, depth: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.config = config
        self.depth = depth
        self.keys: list[Hashable] = []

    def forward(self, codes: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        state = dict(zip(self.keys, tensors, strict=True))
        audio = self.backbone.decode_window(self._latents(codes), state, self.config.texture, 0)
        return audio, *(state[key] for key in self.keys)

    @torch.no_grad()
    def find_state(self, codes: torch.Tensor) -> State:
        """Decode once to learn what the state holds. One without fixed shapes stays inside the graph."""
        state = StreamingState()
        if self.backbone.stacks_state:
            self.backbone.decode_window(self._latents(codes), state, self.config.texture, 0)
        self.keys = list(state)
        return {
            f"state_{index}": torch.zeros(each.shape, dtype=each.dtype) for index, each in enumerate(state.values())
        }

    def _latents(self, codes: torch.Tensor) -> torch.Tensor:
        """A graph has no loop over a free number of layers. So it looks up all, and gives absent ones no weight."""
        batch, layers, frames = codes.shape
        quantizer = self.backbone.quantizer
        depth = self.depth
        # Unlike a slice, these indices fail if there are more layers than codebooks.
        given = torch.arange(layers)
        weights = torch.zeros(depth).scatter(0, given, torch.ones(layers))
        rows = F.pad(codes.transpose(0, 1).flatten(1), (0, 0, 0, depth))
        latents = torch.zeros(())
        for first, stack in quantizer.first_layers(depth):
            words = [weights[layer] * book.decode(rows[layer]) for layer, book in enumerate(stack.codebooks, first)]
            latents = latents + weights[first] * stack.project_out(sum(words[1:], words[0]))
        return latents.reshape(batch, frames, latents.shape[-1])


def _write(decoder: _Decoder, path: Path, float16: bool) -> State:
    replace_encodec_layers(decoder)
    codes = _random_codes(decoder.config, 2, min(2, decoder.depth), 23)
    state = decoder.find_state(codes)
    outputs = ["audio", *(f"next_{name}" for name in state)]
    axes = {name: {0: "batch"} for name in (*state, *outputs)}
    axes |= {"codes": {0: "batch", 1: "layers", 2: "frames"}, "audio": {0: "batch", 1: "samples"}}
    write_graph(decoder, {"codes": codes, **state}, outputs, axes, path, translations(), float16)
    return state


def _random_codes(config: LaceCodecConfig, *shape: int) -> torch.Tensor:
    return torch.randint(config.codebook_size, shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _check(path: Path, example: State, backbone: Backbone, config: LaceCodecConfig, depth: int, float16: bool) -> None:
    """A trace follows one path through the code, so other sizes than those of its example are tried."""
    session = open_graph(path)
    tolerance = _SPECTRAL_TOLERANCE if isinstance(backbone, SpectralBackbone) else _TOLERANCE
    tolerance += _FLOAT16_TOLERANCE * float16
    cause = (
        "Are its weights too fine for float16?"
        if float16
        else "Does the code branch on a size, or draw random numbers?"
    )
    for shape in [(1, 1, 1), (3, math.ceil(depth / 2), 4), (1, depth, 37)]:
        codes = _random_codes(config, *shape)
        latents = torch.stack([backbone.quantizer.decode(item) for item in codes])
        expected = backbone.decode_textured(latents, config.texture, 0)
        state = [each[:1].repeat_interleave(len(codes), 0).numpy() for each in example.values()]
        # A graph with a streaming state gets the codes in chunks.
        chunks = [chunk for chunk in codes.tensor_split([1, 3], -1) if chunk.numel()] if state else [codes]
        pieces = []
        for chunk in chunks:
            audio, *state = session.run(None, {"codes": chunk.numpy(), **dict(zip(example, state, strict=True))})
            pieces.append(audio)
        found = np.concatenate(pieces, -1)
        peak = float(expected.abs().max())
        if found.shape != expected.shape or not np.abs(found - expected.numpy()).max() <= tolerance * peak:
            raise ValueError(f"For codes of shape {shape}, the graph gives other audio than torch. {cause}")


def _describe(codec: LaceCodecModel, state: State) -> dict[str, Any]:
    config = codec.config
    return {
        "format_version": FORMAT_VERSION,
        "backbone_type": config.backbone_type,
        **asdict(config.geometry),
        "context_frames": codec.backbone.context_frames(config.context_frames),
        "state": [
            {"name": name, "shape": each.shape[1:], "dtype": each.numpy().dtype.name} for name, each in state.items()
        ],
        "origin": codec.origin,
        "fingerprints": codec.fingerprints(),
        "license": config.license,
        "made_from": credits_of(config),
        "credit": credit_text(config),
    }
