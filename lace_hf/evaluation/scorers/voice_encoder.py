"""A GE2E speaker encoder (Wan et al., 2018) on the weights in Resemblyzer's wheel.

The package itself is never imported: its `webrtcvad` needs `pkg_resources`, which setuptools no longer has.
"""

from importlib.metadata import distribution

import numpy as np
import torch
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from torch import nn

from ...audio import Samples
from .base import RATE

_HOP, _MELS, _DIM = 160, 40, 256
# Resemblyzer's windows, in frames: 1.6 s long, 1.3 to the second, and the last at least three quarters full.
_WINDOW, _STEP, _LEAST = 160, 77, 120
# Resemblyzer only raises quiet clips, to -30 dBFS. One level for all must be that of ordinary recordings.
_LEVEL = 10 ** (-23 / 20)
_PAUSE_BELOW_PEAK = 10 ** (-25 / 10)


class VoiceEncoder(nn.Module):
    """Three LSTM layers over a mel power spectrogram."""

    def __init__(self) -> None:
        from torchaudio.transforms import MelSpectrogram

        super().__init__()
        # The weights were trained on librosa's mel bands, which are Slaney's.
        self.mel = MelSpectrogram(
            RATE, n_fft=400, hop_length=_HOP, n_mels=_MELS, pad_mode="constant", norm="slaney", mel_scale="slaney"
        )
        self.lstm = nn.LSTM(_MELS, _DIM, num_layers=3, batch_first=True)
        self.linear = nn.Linear(_DIM, _DIM)

    @classmethod
    def from_resemblyzer(cls) -> "VoiceEncoder":
        path = distribution("resemblyzer").locate_file("resemblyzer/pretrained.pt")
        saved, encoder = torch.load(str(path), map_location="cpu", weights_only=True)["model_state"], cls()
        encoder.load_state_dict(encoder.state_dict() | {name: saved[name] for name, _ in encoder.named_parameters()})
        return encoder.eval()

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        """A `(256,)` vector of length 1, for `(samples,)` audio at 16 kHz that has been through `prepare`."""
        count = 1 + max(len(audio) // _HOP - _LEAST, 0) // _STEP
        frames = self.mel(nn.functional.pad(audio, (0, _WINDOW * _HOP)))
        _, (states, _) = self.lstm(frames.unfold(1, _WINDOW, _STEP)[:, :count].permute(1, 2, 0))
        windows = nn.functional.normalize(self.linear(states[-1]).relu())
        return nn.functional.normalize(windows.mean(0), dim=0)


def prepare(audio: Samples) -> Samples:
    """`(samples,)` speech at 16 kHz, with its pauses cut to about 0.2 s and its level set to -23 dBFS.

    The encoder was trained without pauses, and its input is not logarithmic: both would pass for traits of a voice.
    """
    power = uniform_filter1d(np.square(audio, dtype=np.float64), round(0.03 * RATE))
    speech = audio[maximum_filter1d(power, round(0.2 * RATE)) >= _PAUSE_BELOW_PEAK * power.max()]
    return (speech * (_LEVEL / np.sqrt(np.square(speech, dtype=np.float64).mean()))).astype(np.float32)
