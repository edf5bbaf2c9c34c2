"""Stand-ins for the parts of a codec's decoder that torch cannot trace, or that ONNX Runtime would run slowly."""

import functools
import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.encodec.modeling_encodec import EncodecConv1d, EncodecLSTM

from ..backbones.spectral.backbone import SpectralBackbone
from ..backbones.spectral.phase import FLOOR, Stft, phase_steps, refine
from ..codec.configuration_lace_codec import LaceCodecConfig

# A phase is carried along 2 to this power points, which is over a minute of one unbroken tone.
_DOUBLINGS = 14


def replace_encodec_layers(network: nn.Module) -> None:
    """Replace EnCodec's convolutions and LSTMs in `network`. After that it serves only to be traced."""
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
        self.conv = original.conv
        self.norm = getattr(original, "norm", nn.Identity())
        self.mode = original.pad_mode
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


@torch.no_grad()
def replace_phase_search(backbone: SpectralBackbone, config: LaceCodecConfig) -> None:
    """Replace the STFT and the search for a phase. The audio aims at the same magnitudes, and gets another phase."""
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
    length = stft.window_length
    window = torch.hann_window(stft.window_length)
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
    lower = padded[:, 1:-1, :-2]
    higher = padded[:, 1:-1, 2:]
    over_frames = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    steps = phase_steps(over_frames, higher - lower, torch.arange(bins), stft.window_length // stft.hop_length)
    per_frame, per_bin = (each.flatten(1) for each in steps)
    sides = torch.where(torch.maximum(lower, higher) > levels, torch.where(higher > lower, 1, -1), 0).flatten(1)
    points = torch.arange(frames * bins)
    has_past = points >= bins
    sources = points + torch.where(sides == 0, -bins * has_past.long(), sides)
    in_time = per_frame + per_frame.gather(1, sources)
    in_frequency = per_bin + per_bin.gather(1, sources)
    phases = torch.where(sides == 0, in_time * has_past, -sides * in_frequency) / 2
    for _ in range(_DOUBLINGS):
        phases = phases - math.tau * (phases / math.tau).floor()
        phases = phases + phases.gather(1, sources)
        sources = sources.gather(1, sources)
    return phases.reshape(magnitudes.shape)
