"""A codec's decoder, from frame codes to audio, as an ONNX graph. docs/reference/onnx.md describes the files."""

import copy
import functools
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
from transformers.models.encodec.modeling_encodec import EncodecConv1d, EncodecLSTM

from ..atomic import atomic_folder
from ..backbones.base import Backbone, StreamingState
from ..backbones.spectral.backbone import SpectralBackbone
from ..backbones.spectral.phase import FLOOR, Stft, phase_steps, refine
from ..codec.configuration_lace_codec import LaceCodecConfig
from ..codec.modeling_lace_codec import LaceCodecModel
from ..devices import open_graph
from ..hub.card import credit_of, write_card
from ..hub.credits import credits_of
from .graph import check_extra, write_graph


def make_traceable(network: nn.Module) -> None:
    """Replace those layers wherever `network` has them. After that it serves only to be traced."""
    for name, module in list(network.named_modules()):
        if isinstance(module, EncodecConv1d) and module.conv.stride == (1,):
            network.set_submodule(name, _PaddedConv(module))
        elif isinstance(module, EncodecLSTM):
            network.set_submodule(name, _ResidualLstm(module.lstm))


def translations() -> dict[Any, Any]:
    """What the stand-ins' own operators are in ONNX."""
    from onnxscript import opset18 as op

    def lstm(steps: Any, input_weight: Any, hidden_weight: Any, bias: Any) -> Any:
        outputs, _, _ = op.LSTM(steps, input_weight, hidden_weight, bias, hidden_size=hidden_weight.shape[-1])
        return op.Squeeze(outputs, [1])  # type: ignore[arg-type]

    return {torch.ops.lace_hf.lstm.default: lstm}


class _PaddedConv(nn.Module):
    """An `EncodecConv1d` of stride 1. That holds its padding in tensors, which a trace cannot read."""

    def __init__(self, original: EncodecConv1d) -> None:
        super().__init__()
        self.conv, self.norm, self.mode = original.conv, getattr(original, "norm", nn.Identity()), original.pad_mode
        total = int(original.padding_total)
        self.padding = (total, 0) if original.causal else (total - total // 2, total // 2)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.mode != "reflect" or not any(self.padding):
            return self.norm(self.conv(F.pad(hidden, self.padding, self.mode)))
        # A signal that is too short to reflect first gets zeros.
        length = hidden.shape[-1]
        missing: Any = torch.sym_max(max(self.padding) + 1 - length, 0)
        longer = F.pad(hidden, (0, missing))
        return self.norm(self.conv(F.pad(longer, self.padding, "reflect")[..., : length + sum(self.padding)]))


class _ResidualLstm(nn.Module):
    """An `EncodecLSTM`. torch's exporter takes the number of steps of its own LSTM for a constant."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.ParameterList([_onnx_gates(first), _onnx_gates(second), torch.cat(list(map(_onnx_gates, biases)), 1)])
            for first, second, *biases in lstm.all_weights
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        steps = hidden.permute(2, 0, 1)
        for weights in self.layers:
            steps = _lstm(steps, *weights.parameters())
        return hidden + steps.permute(1, 2, 0)


def _onnx_gates(weight: Any) -> torch.Tensor:
    """ONNX has an axis for the direction, and another order of gates."""
    input_gate, forget, cell, output = weight.detach().chunk(4)
    return torch.cat([input_gate, output, forget, cell])[None]


@torch.library.custom_op("lace_hf::lstm", mutates_args=())
def _lstm(
    steps: torch.Tensor, input_weight: torch.Tensor, hidden_weight: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    raise NotImplementedError("This operator runs only in ONNX.")


_lstm.register_fake(lambda steps, *weights: steps.new_empty(steps.shape))


# A phase is carried along 2 to this power points, which is over a minute of one unbroken tone.
_DOUBLINGS = 14


@torch.no_grad()
def rebuild_in_tensors(backbone: SpectralBackbone, config: LaceCodecConfig) -> None:
    """Put the stand-ins in. The audio then aims at the same magnitudes, and gets another phase."""
    backbone.stft = _MatrixStft(backbone.stft.window_length, backbone.stft.hop_length)
    backbone.rebuild_waveform = _rebuild_waveform
    # The decoder caches a few tables, which must not get the empty tensors of a trace.
    backbone.decode_textured(torch.zeros(1, 2, config.latent_size), config.texture, 0)


class _MatrixStft(Stft):
    """Transforms by a matrix product. At the bundled codecs' 800 samples, ONNX Runtime's own DFT is far slower."""

    def analyse(self, audio: torch.Tensor) -> torch.Tensor:
        parts = F.conv1d(self.padded(audio)[:, None], _bases(self)[0], stride=self.hop_length).mT
        return torch.view_as_complex(parts.unflatten(2, (-1, 2)).contiguous())

    def synthesise(self, spectra: torch.Tensor) -> torch.Tensor:
        sums = F.conv_transpose1d(torch.view_as_real(spectra).flatten(2).mT, _bases(self)[1], stride=self.hop_length)
        return self._cut(sums) / self.overlap(_bases(self)[2], spectra.shape[1])

    def overlap(self, window: torch.Tensor, num_frames: int) -> torch.Tensor:
        ones = torch.ones(1, 1, num_frames)
        return self._cut(F.conv_transpose1d(ones, window.square()[None, None], stride=self.hop_length))

    def _cut(self, sums: torch.Tensor) -> torch.Tensor:
        return F.pad(sums[:, 0], (-self.margin, self.margin + self.hop_length - self.window_length))


@functools.cache
def _bases(stft: Stft) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The windowed transform and its inverse as `(2 * bins, 1, window_length)` filters, and the window."""
    length, window = stft.window_length, torch.hann_window(stft.window_length)
    forward = torch.view_as_real(torch.fft.rfft(torch.eye(length))).flatten(1).T
    inverse = torch.fft.irfft(torch.view_as_complex(torch.eye(len(forward)).unflatten(1, (-1, 2))), length)
    return (forward * window)[:, None].contiguous(), (inverse * window)[:, None], window


def _rebuild_waveform(magnitudes: torch.Tensor, stft: Stft, iterations: int) -> torch.Tensor:
    return refine(magnitudes, _first_phase(magnitudes, stft), stft, iterations)


def _first_phase(magnitudes: torch.Tensor, stft: Stft) -> torch.Tensor:
    """Each point takes its phase from its louder neighbour in frequency, and a peak from the frame before.

    Unlike the search from the loudest point, this needs no order. All paths are summed at once, by pointer jumping.
    """
    _, frames, bins = magnitudes.shape
    levels = (magnitudes + FLOOR * magnitudes.amax((1, 2), keepdim=True) + 1e-30).log()
    padded = F.pad(levels, (1, 1, 1, 1), mode="replicate")
    lower, higher, over_frames = padded[:, 1:-1, :-2], padded[:, 1:-1, 2:], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    steps = phase_steps(over_frames, higher - lower, torch.arange(bins), stft.window_length // stft.hop_length)
    per_frame, per_bin = (each.flatten(1) for each in steps)
    sides = torch.where(torch.maximum(lower, higher) > levels, torch.where(higher > lower, 1, -1), 0).flatten(1)
    points = torch.arange(frames * bins)
    has_past = points >= bins
    sources = points + torch.where(sides == 0, -bins * has_past.long(), sides)
    in_time, in_frequency = per_frame + per_frame.gather(1, sources), per_bin + per_bin.gather(1, sources)
    phases = torch.where(sides == 0, in_time * has_past, -sides * in_frequency) / 2
    for _ in range(_DOUBLINGS):
        phases = phases - math.tau * (phases / math.tau).floor()
        phases, sources = phases + phases.gather(1, sources), sources.gather(1, sources)
    return phases.reshape(magnitudes.shape)


GRAPH_NAME, DESCRIPTION_NAME = "decoder.onnx", "decoder.json"
FORMAT_VERSION = 1
# Of the audio's peak. Rounding alone gives a hundredth of the first, but it can move a peak that a phase comes from.
_TOLERANCE, _SPECTRAL_TOLERANCE = 1e-3, 0.05

State = dict[str, torch.Tensor]


def export_decoder(codec: LaceCodecModel, folder: str | os.PathLike[str], exact: bool = True) -> None:
    """Write `decoder.onnx` and `decoder.json` into `folder`, which must be new or empty.

    The graph takes `(batch, layers, frames)` int64 codes, one for each frame, and gives `(batch, frames * hop_length)`
    float32 samples. Mimi's also takes and gives its streaming state. The graph is kept only if ONNX Runtime gives the
    audio that torch does.

    Args:
        exact: False allows the spectral backbone, whose graph finds another phase than `codec.decode` does. Its audio
            sounds alike, but has other samples.

    Raises:
        ValueError: The backbone's decoder cannot be a graph.
    """
    check_extra()
    config = codec.config
    backbone = copy.deepcopy(codec.backbone).to("cpu", torch.float32).eval()
    if isinstance(backbone, SpectralBackbone):
        if exact:
            raise ValueError(
                "The spectral backbone of lace-mini and lace-small cannot be exported exactly, as no graph can hold "
                "its search for a phase. For one that sounds alike, call lace_hf.export.export_decoder(exact=False)."
            )
        rebuild_in_tensors(backbone, config)
    with atomic_folder(folder) as partial, tqdm(desc="Exporting the decoder", total=2, leave=False) as progress:
        try:
            state = _write(_Decoder(copy.deepcopy(backbone), config), partial / GRAPH_NAME)
            progress.update()
            _check(partial / GRAPH_NAME, state, backbone, config)
        except OSError:
            raise
        except Exception as error:  # Those of the exporter and of ONNX Runtime have no other base in common.
            cause = textwrap.shorten(str(error.__cause__ or error), 400)
            raise ValueError(f"The {config.backbone_type} backbone's decoder cannot be exported: {cause}") from error
        description = json.dumps(_describe(codec, state), indent=2)
        (partial / DESCRIPTION_NAME).write_text(description + "\n", encoding="utf-8")


class _Decoder(nn.Module):
    """Codes and the tensors of the state, to audio and those of the next state."""

    def __init__(self, backbone: Backbone, config: LaceCodecConfig) -> None:
        super().__init__()
        self.backbone, self.config = backbone, config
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
        quantizer, (batch, layers, frames) = self.backbone.quantizer, codes.shape
        depth = len(quantizer.codebooks)
        # Unlike a slice, these indices fail if there are more layers than codebooks.
        given = torch.arange(layers)
        weights = torch.zeros(depth).scatter(0, given, torch.ones(layers))
        rows = F.pad(codes.transpose(0, 1).flatten(1), (0, 0, 0, depth))
        latents = torch.zeros(())
        for first, stack in quantizer.first_layers(depth):
            words = [weights[layer] * book.decode(rows[layer]) for layer, book in enumerate(stack.codebooks, first)]
            latents = latents + weights[first] * stack.project_out(sum(words[1:], words[0]))
        return latents.reshape(batch, frames, latents.shape[-1])


def _write(decoder: _Decoder, path: Path) -> State:
    make_traceable(decoder)
    codes = _codes(decoder.config, 2, min(2, decoder.config.num_codebooks), 23)
    state = decoder.find_state(codes)
    outputs = ["audio", *(f"next_{name}" for name in state)]
    axes = {name: {0: "batch"} for name in (*state, *outputs)}
    axes |= {"codes": {0: "batch", 1: "layers", 2: "frames"}, "audio": {0: "batch", 1: "samples"}}
    write_graph(decoder, {"codes": codes, **state}, outputs, axes, path, translations())
    return state


def _codes(config: LaceCodecConfig, *shape: int) -> torch.Tensor:
    return torch.randint(config.codebook_size, shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def _check(path: Path, example: State, backbone: Backbone, config: LaceCodecConfig) -> None:
    """A trace follows one path through the code, so other sizes than those of its example are tried."""
    session = open_graph(path)
    tolerance = _SPECTRAL_TOLERANCE if isinstance(backbone, SpectralBackbone) else _TOLERANCE
    for shape in [(1, 1, 1), (3, -(-config.num_codebooks // 2), 4), (1, config.num_codebooks, 37)]:
        codes, pieces = _codes(config, *shape), []
        expected = backbone.decode_textured(torch.stack(list(map(backbone.quantizer.decode, codes))), config.texture, 0)
        state = [each[:1].repeat_interleave(len(codes), 0).numpy() for each in example.values()]
        for piece in filter(torch.numel, codes.tensor_split([1, 3], -1)) if state else [codes]:
            audio, *state = session.run(None, {"codes": piece.numpy(), **dict(zip(example, state, strict=True))})
            pieces.append(audio)
        found, peak = np.concatenate(pieces, -1), float(expected.abs().max())
        if found.shape != expected.shape or not np.abs(found - expected.numpy()).max() <= tolerance * peak:
            raise ValueError(
                f"For codes of shape {shape}, the graph gives other audio than torch. "
                "Does the code branch on a size, or draw random numbers?"
            )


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
        "credit": credit_of(write_card(config, "exported/decoder", None)),
    }
