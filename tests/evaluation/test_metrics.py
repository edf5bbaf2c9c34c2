"""The metrics that come with pip, long clips, and metrics that do not load."""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import audio_utils

import lace_hf
from lace_hf import evaluation
from lace_hf.audio.reader import read_mono
from lace_hf.evaluation.metrics import SCORERS, MetricModels, Pair, Unavailable
from lace_hf.evaluation.metrics.base import paired_pieces
from lace_hf.evaluation.metrics.speakers import VoiceEncoder, prepare
from lace_hf.evaluation.report import COLUMNS

RATE = 16_000
ONE, OTHER = (read_mono(path, RATE) for path in list(lace_hf.MINI_VOICES.values())[:2])


def noisy(audio, level=0.02):
    return audio + level * np.random.default_rng(0).standard_normal(len(audio)).astype(np.float32)


def clip_metric(name):
    return SCORERS[name](MetricModels())


def test_every_metric_has_a_column_and_mos_is_called_predicted():
    assert set(SCORERS) < set(COLUMNS)
    assert all("predicted" in COLUMNS[name].heading for name in ("mos", "single_mos"))


def test_mos_hears_noise_and_prints_nothing(capsys):
    metric = evaluation.load("mos")
    clean = metric.compute(predictions=[ONE, 0 * ONE], sampling_rate=RATE)
    assert clean["mos_failed"] == {1: "a constant signal"}
    assert 1 < metric.compute(predictions=[noisy(ONE)], sampling_rate=RATE)["mos"] < clean["mos"] - 0.5 < 4.5
    assert capsys.readouterr().out == ""


def test_voice_similarity_follows_the_speaker_and_not_the_level_or_the_pauses():
    metric = evaluation.load("voice_similarity")

    def similarity(audio, reference):
        return metric.compute(predictions=[audio], references=[reference], sampling_rate=RATE)["voice_similarity"]

    first, second = np.array_split(ONE, 2)
    assert similarity(first, second) > similarity(first, OTHER) + 0.2
    assert similarity(0.05 * ONE, ONE) == pytest.approx(1, abs=1e-4)
    assert similarity(np.pad(ONE, (5 * RATE, 80 * RATE)), ONE) > 0.98


@pytest.mark.filterwarnings("ignore:Please import `binary_dilation`")
def test_embeddings_are_resemblyzers(monkeypatch):
    def melspectrogram(y, sr, n_fft, hop_length, n_mels):
        """librosa's defaults, by transformers: librosa itself compiles for 20 s on its first call."""
        bands = audio_utils.mel_filter_bank(1 + n_fft // 2, n_mels, 0, sr / 2, sr, "slaney", "slaney")
        window = audio_utils.window_function(n_fft)
        return audio_utils.spectrogram(y, window, n_fft, hop_length, power=2, pad_mode="constant", mel_filters=bands)

    monkeypatch.setitem(sys.modules, "webrtcvad", ModuleType("webrtcvad"))
    monkeypatch.setattr(
        "resemblyzer.audio.librosa", SimpleNamespace(feature=SimpleNamespace(melspectrogram=melspectrogram))
    )
    theirs = importlib.import_module("resemblyzer").VoiceEncoder("cpu", verbose=False)
    ours = VoiceEncoder.from_resemblyzer()
    audio = prepare(np.concatenate([ONE, OTHER]))
    # Under one window, either side of where a second one begins to count, and many.
    for length in (6000, 31_519, 31_520, len(audio)):
        embedding = ours(torch.from_numpy(audio[:length])).detach()
        np.testing.assert_allclose(embedding, theirs.embed_utterance(audio[:length]), atol=1e-5)


def test_pieces_are_even_and_leave_out_only_silence():
    audio = np.arange(1, 102, dtype=np.float32)
    cut = paired_pieces(Pair(-audio, audio, 1), 20)
    assert {len(reference) for _, reference in cut} == {16, 17}
    assert np.array_equal(np.concatenate([piece for piece, _ in cut]), -audio)
    assert len(paired_pieces(Pair(audio, audio * (audio > 40), 1), 20)) == 4


def test_pesq_survives_more_bursts_of_speech_than_its_library_has_room_for():
    burst = np.concatenate([noisy(np.zeros(4000, np.float32), 0.1), np.zeros(4000, np.float32)])
    clip = np.tile(burst, 80)
    assert clip_metric("pesq")(Pair(clip, clip, RATE)).total == pytest.approx(4.644, abs=1e-3)


def test_a_long_clip_counts_to_its_end_and_cannot_hide_a_dropout():
    stoi = clip_metric("stoi")
    half = np.resize(ONE, 21 * RATE)
    whole = np.tile(half, 2)
    late = stoi(Pair(noisy(half), half, RATE)).total
    assert late < 0.99
    assert stoi(Pair(np.concatenate([half, noisy(half)]), whole, RATE)).total == pytest.approx((1 + late) / 2)
    with pytest.raises(ValueError, match="constant"):
        stoi(Pair(np.concatenate([half, 0 * half]), whole, RATE))


@pytest.mark.parametrize(
    ("metric", "package"),
    [("utmos", "torchaudio"), ("mos", "distillmos"), ("voice_similarity", "torchaudio"), ("pesq", "pesq")],
)
def test_a_missing_package_is_named(monkeypatch, metric, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(Unavailable, match=rf"^{package} is not installed.*\[eval\]"):
        evaluation.load(metric, trust_remote_code=True)


def test_a_broken_package_is_named_and_only_the_log_has_its_path(monkeypatch, tmp_path, caplog):
    (tmp_path / "torchaudio.py").write_text("raise OSError(__file__ + ': undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchaudio", raising=False)
    with pytest.raises(
        Unavailable, match=r"^torchaudio, whose build must match torch's, could not be loaded \(OSError\)$"
    ):
        evaluation.load("utmos", trust_remote_code=True)
    assert f"{tmp_path}/torchaudio.py: undefined symbol" in caplog.text
