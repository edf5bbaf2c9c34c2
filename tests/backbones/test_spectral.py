"""Padded batches through the spectral backbone, with the bundled weights."""

import pytest
import torch

from lace_hf import MINI_CODEC, SMALL_CODEC, LaceCodecModel
from tests.helpers.signals import speech


@pytest.fixture(scope="module", params=[SMALL_CODEC, MINI_CODEC], ids=["small", "mini"])
def codec(request):
    return LaceCodecModel.from_pretrained(request.param)


@pytest.fixture(scope="module")
def clips():
    """They end in the middle of speech, on and off a frame's edge, and one has a DC offset."""
    return [speech(24_000, 12_000), speech(11_001, 30_000) + 0.2, speech(100, 20_000), speech(23_999, 40_000)]


@torch.no_grad()
def test_padding_reaches_no_clip_in_encoding(codec, clips):
    backbone = codec.backbone
    hop = codec.config.hop_length
    for together, clip in zip(backbone.encode_batch(clips, hop), clips, strict=True):
        alone = backbone.encode_window(clip[None], hop, {})[0]
        assert alone[-1].abs().max() > 0.5
        torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
        assert torch.equal(backbone.encode_batch([clip], hop)[0], alone)


@torch.no_grad()
def test_padding_reaches_no_clip_in_decoding(codec, clips):
    backbone = codec.backbone
    items = codec.backbone.encode_batch(clips, codec.config.hop_length)
    for together, item in zip(backbone.decode_batch(items, 1.0), items, strict=True):
        alone = backbone.decode_textured(item[None], 1.0, 0)[0]
        assert together.shape == alone.shape
        # Rounding can turn the phase, which is rebuilt, so the spectra are compared by their magnitudes.
        ours, theirs = (backbone.stft.analyse(audio[None])[0].abs() for audio in (together, alone))
        assert ((ours - theirs).norm(dim=1) < 0.01 * theirs.norm(dim=1))[-4:].all()
        assert (ours - theirs).norm() < 0.01 * theirs.norm()
