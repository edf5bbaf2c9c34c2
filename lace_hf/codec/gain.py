"""Automatic gain, for a backbone whose quality depends on level. A gain is a whole number of steps of about 3 dB."""

from dataclasses import dataclass, field

import numpy as np
import torch

from ..format.contents import MAX_GAIN
from .activity import Activity, Floats, decibels, nearby

_STEP_DB = 10 * np.log10(2)
# In dB under full scale: the level that suits Mimi, the lowest that it still codes as well, and an overload.
_BEST = -17.0
_ORDINARY = -30.0
_TOO_LOUD = -6.0
_LEVEL_SECONDS = 0.8
# The gain follows only what is surely a talker, since ids have no scales, and would give typing back as loud as speech.
# That is voiced, and this far over the least power within this time.
_OVER_FLOOR = 12.0
_FLOOR_SECONDS = 2.5
# Under this level, a voice is more likely a neighbour's that leaks in, and must stand out twice as far.
_CROSSTALK = -70.0
# A stretch of this length is voiced if this band of it repeats this well at one of these pitches.
_STRETCH_SECONDS = 0.08
_VOICE_BAND_HZ = (75.0, 2000.0)
_PERIODICITY = 0.5
_PITCHES_HZ = (70.0, 400.0)
# Power is measured in parts of a frame that are too short to hold rumble.
_PARTS_PER_SECOND = 150
# Mimi's latents show little of a word that peaks under this level, or less than this far over the background. So such
# a word looks cheaper to merge than it is to the ear.
_FULL_PEAK = -28.0
_FULL_CONTRAST = 28.0
_MOST_EMPHASIS = 30.0
_LEVEL_STEP = 14.0
_FURTHEST_OFF = 14.0
_NEEDLESS = 5.0
# A change of gain costs as much as a second of speech that is this far off its level, in dB. In speech, it costs more.
_CHANGE_COST = 9.0**2
_RAMP_SAMPLES = 240
# A DC offset is removed if it is this large after the gain. Its estimate forgets with this time constant.
_MOST_OFFSET = 0.01
_OFFSET_SECONDS = 2.0
# So is one that wanders this far. The mean of a frame with fewer samples would hold some of the voice.
_MOST_DRIFT = 0.05
_LEAST_DRIFT_SAMPLES = 1000


@dataclass
class Normalizer:
    """Follows one stream, window by window. A live chunk gets one gain throughout."""

    frame_rate: float
    hop_length: int
    is_live: bool = False
    gain: int | None = None
    # For each gain, the cost of the best way through the stream so far that ends in it.
    _costs: Floats = field(default_factory=lambda: np.zeros(MAX_GAIN + 1))
    # The levels of the latest frames.
    _recent: Floats = field(default_factory=lambda: np.zeros(0))
    _offset: tuple[float, float] = (0.0, 0.0)

    def __call__(self, audio: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The next `(samples,)` at their best level, and the `(frames,)` scales that undo that."""
        levels = frame_levels(audio, self.frame_rate, self.hop_length)
        self._recent = np.append(self._recent[-self._frames(_FLOOR_SECONDS) :], levels)
        is_speech = self._find_speech(audio, levels)
        gains = self._best_path(self._mismatch(levels, is_speech), is_speech)
        before = self.gain
        self.gain = int(gains[-1])
        scales = to_scales(torch.from_numpy(gains)).to(audio.device)
        audio = _without_drift(self._without_offset(audio.float(), float(scales.min())), scales, self.hop_length)
        if not (gains.any() or before):
            return audio, scales
        ramped = to_scales(torch.from_numpy(np.append(gains[0] if before is None else before, gains))).to(audio.device)
        return audio / envelope(ramped[None], self.hop_length)[0, self.hop_length :][: len(audio)], scales

    def _frames(self, seconds: float) -> int:
        return max(round(seconds * self.frame_rate), 1)

    def _find_speech(self, audio: torch.Tensor, levels: Floats) -> np.ndarray:
        """Which frames of these `(frames,)` levels guide the gain. Speech that is missed only keeps the gain it has."""
        reach = self._frames(_FLOOR_SECONDS)
        floors = nearby(np.minimum, self._recent, reach, reach)[-len(levels) :]
        is_clear = levels > floors + _OVER_FLOOR * np.where(levels > _CROSSTALK, 1, 2)
        return is_clear & voiced_frames(audio, self.frame_rate * self.hop_length, self.hop_length)

    def _mismatch(self, levels: Floats, is_speech: np.ndarray) -> Floats:
        """`(frames, gains)`: how badly each gain suits each frame. All gains suit a pause."""
        reach = self._frames(_LEVEL_SECONDS)
        count = len(levels)
        powers = 10 ** (self._recent[-(reach + count) :] / 10)
        # Σp² / Σp is the level of the loud frames, whatever the fraction of quiet ones.
        squares, sums = (np.convolve(powers**n, np.ones(reach + 1)) for n in (2, 1))
        up_to = (squares / sums)[:-reach][-count:]
        from_on = (squares / sums)[reach:][-count:]
        lower, higher = np.sort(
            10 * np.log10([np.maximum(up_to, from_on)] * 2 if self.is_live else [up_to, from_on]), 0
        )
        # Where the two sides differ much, the louder one must not hide the start or the end of a soft talker.
        level = np.asarray(np.where(higher > lower + _LEVEL_STEP, lower, higher))[:, None]
        gains = _STEP_DB * np.arange(MAX_GAIN + 1)
        off = np.abs(level + gains - _BEST) + 1
        off[:, 0] *= level[:, 0] < _ORDINARY
        off[:, 1:] += _NEEDLESS * (level >= _ORDINARY)
        # The soft start of a word is far off too, so only a longer stretch may call for a change.
        off = off.clip(max=_FURTHEST_OFF) + off / (6 if self.is_live else 20)
        # A frame's gain reaches into the next, by the ramp.
        loudest = nearby(np.maximum, levels, 0, 1)
        overload = (loudest[:, None] + gains - _TOO_LOUD).clip(0) * (gains > 0)
        return (off**2 * is_speech[:, None] + (10 * overload) ** 2) / self.frame_rate

    def _best_path(self, mismatch: Floats, is_speech: np.ndarray) -> np.ndarray:
        """`(frames,)` gains by the Viterbi algorithm. A change comes as late as it can, so pauses hold the gain."""
        costs = self._costs
        sources = np.empty(mismatch.shape, np.int64)
        every = np.arange(MAX_GAIN + 1)
        if self.is_live and self.gain is None:
            costs = np.where(every > 0, _CHANGE_COST, 0.0)  # With nothing heard yet, the level is taken to be ordinary.
        for frame, own in enumerate(mismatch):
            changed = costs.min() + _CHANGE_COST * (1 + is_speech[frame] / 2)
            sources[frame] = np.where(changed <= costs, costs.argmin(), every)
            costs = np.minimum(costs, changed) + own
        path = np.full(len(mismatch), costs.argmin())
        self._costs = costs - costs.min()
        if not self.is_live:
            for frame in range(len(path) - 1, 0, -1):
                path[frame - 1] = sources[frame, path[frame]]
        return path

    def _without_offset(self, audio: torch.Tensor, scale: float) -> torch.Tensor:
        """Digital silence has no offset, and gets none."""
        frames = _in_frames(audio, self.hop_length).numpy(force=True)
        is_sound = frames.any(1).repeat(self.hop_length)[: len(audio)]
        kept = np.exp(-len(frames) / self.frame_rate / _OFFSET_SECONDS)
        total = kept * self._offset[0] + float(audio.sum())
        count = kept * self._offset[1] + np.count_nonzero(is_sound)
        self._offset = total, count
        offset = total / max(count, 1)
        if abs(offset) <= _MOST_OFFSET * scale:
            return audio
        return audio - offset * torch.from_numpy(is_sound).to(audio.device)


def frame_levels(audio: torch.Tensor, frame_rate: float, hop_length: int) -> Floats:
    """The `(frames,)` levels of `(samples,)`, in dB under full scale, without DC and rumble."""
    frames = _in_rows(audio, hop_length)
    count = max(round(_PARTS_PER_SECOND / frame_rate), 1)
    parts = frames[:, hop_length % count :].reshape(len(frames), count, -1)
    return decibels(parts.var(2).mean(1, dtype=np.float64))


def voiced_frames(audio: torch.Tensor, sampling_rate: float, hop_length: int) -> np.ndarray:
    """Whether each frame of `(samples,)` is voiced, by the autocorrelation of the stretch in which it starts."""
    length = round(_STRETCH_SECONDS * sampling_rate)
    powers = np.abs(np.fft.rfft(_in_rows(audio, length), 2 * length)) ** 2
    hertz = np.fft.rfftfreq(2 * length, 1 / sampling_rate)
    correlations = np.fft.irfft(powers * (hertz == hertz.clip(*_VOICE_BAND_HZ)))
    longest, shortest = (round(sampling_rate / pitch) for pitch in _PITCHES_HZ)
    is_voiced = correlations[:, shortest:longest].max(1) > _PERIODICITY * correlations[:, 0]
    return is_voiced[np.arange(0, len(audio), hop_length) // length]


def _in_rows(audio: torch.Tensor, length: int) -> np.ndarray:
    """The last row is filled by reflection, so that it has the level of its own samples."""
    samples = audio.float().numpy(force=True)
    if missing := -len(samples) % length:
        samples = np.pad(samples, (0, missing), "reflect")
    return samples.reshape(-1, length)


def emphasize_faint(activity: Activity, scales: torch.Tensor | None) -> Floats:
    """The `(frames,)` importance, raised for audible sound by the amplitude that it still lacks after the gain."""
    gains = 0 if scales is None else -20 * np.log10(scales.numpy(force=True))
    full_peaks = np.maximum(_FULL_PEAK - gains, activity.backgrounds + _FULL_CONTRAST)
    emphasis = (10 ** ((full_peaks - activity.peaks) / 20)).clip(1, _MOST_EMPHASIS)
    return np.where(activity.importance == 1, emphasis, activity.importance)


def _without_drift(audio: torch.Tensor, scales: torch.Tensor, hop_length: int) -> torch.Tensor:
    """An offset that wanders overloads Mimi as a steady one does. If it is large, each frame's own mean goes."""
    frames = _in_frames(audio, hop_length)
    if hop_length < _LEAST_DRIFT_SAMPLES or ((means := frames.mean(1)).abs() <= _MOST_DRIFT * scales).all():
        return audio
    drift = torch.nn.functional.interpolate(means[None, None], scale_factor=hop_length, mode="linear").view_as(frames)
    return (frames - drift * frames.any(1, keepdim=True)).flatten()[: len(audio)]


def _in_frames(audio: torch.Tensor, hop_length: int) -> torch.Tensor:
    return torch.nn.functional.pad(audio, (0, -len(audio) % hop_length)).view(-1, hop_length)


def to_scales(gains: torch.Tensor) -> torch.Tensor:
    """What undoes these gains, in float32."""
    return torch.exp2(-gains.double() / 2).float()


def to_gains(scales: torch.Tensor) -> torch.Tensor:
    """The inverse of `to_scales`."""
    return (-2 * scales.log2()).round().long()


def envelope(scales: torch.Tensor, hop_length: int) -> torch.Tensor:
    """`(batch, frames)` scales for each sample. A frame starts with a short ramp from the one before it.

    A scale of 0 marks silence, from which there is no ramp.
    """
    before = torch.cat([scales[:, :1], scales[:, :-1]], 1)
    ramp = (torch.arange(1, hop_length + 1, device=scales.device) / min(_RAMP_SAMPLES, hop_length)).clamp(max=1)
    ratios = torch.where(before * scales > 0, before / scales, 1.0)
    return (scales[..., None] * ratios[..., None] ** (1 - ramp)).flatten(1)
