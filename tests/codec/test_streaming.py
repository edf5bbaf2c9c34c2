"""Streaming, in Python and through pipes."""

import io
import itertools
import os
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import torch

import lace_hf
from lace_hf.codec.tokens import LaceTokens
from lace_hf.evaluation.metrics import SCORERS, MetricModels, Pair
from tests.helpers.signals import speech
from tests.helpers.streaming import round_trip
from tests.helpers.tiny_models import HOP, tiny_codec
from tests.helpers.tones import jumps

AUDIO = speech(30_011)


def encoded(codec, sizes, **options):
    encoder, chunks, start = codec.live_encoder(**options), [], 0
    for size in itertools.cycle(sizes):
        if start >= len(AUDIO):
            break
        buffer = AUDIO[start : start + size].clone()
        chunks += encoder.push(buffer)
        buffer.fill_(torch.nan)  # As a sound card would fill it again.
        start += size
    return chunks + encoder.flush()


def frame_codes(chunks):
    return torch.cat(list(map(lace_hf.expand_codes, chunks)), -1)


def test_tokens_do_not_depend_on_the_pushes_and_the_audio_has_its_length(codec):
    whole, pieces = (encoded(codec, sizes, chunk_seconds=0.16) for sizes in ([10**6], [0, 1, 777, 5000]))
    assert [int(each.durations[0, 0].sum()) for each in whole] == [12] * 7 + [10]
    assert frame_codes(whole).equal(frame_codes(pieces))
    decoder = codec.live_decoder()
    assert len(torch.cat([*map(decoder.push, whole), decoder.flush()])) == len(AUDIO)


def test_a_causal_backbone_is_exact_for_many_streams_at_once():
    codec = tiny_codec("mimi")
    streams = [(speech(9000, start), codec.live_encoder(0.01, compression_rate=1), []) for start in (6000, 50_000)]
    decoders = {encoder: codec.live_decoder() for _, encoder, _ in streams}
    for start, (audio, encoder, outputs) in itertools.product(range(0, 9001, 500), streams):
        chunks = encoder.push(audio[start : start + 500]) if start < 9000 else encoder.flush()
        outputs += [(tokens, decoders[encoder].push(tokens)) for tokens in chunks]
    for audio, _, outputs in streams:
        expected, (chunks, parts) = codec(audio[None, None], compression_rate=1), zip(*outputs, strict=True)
        assert frame_codes(chunks).equal(expected.audio_codes)
        torch.testing.assert_close(torch.cat(parts), expected.audio_values[0, 0], atol=1e-4, rtol=1e-4)


def test_the_stated_delays_are_the_true_ones(codec):
    encoder, decoder = codec.live_encoder(chunk_seconds=0.32), codec.live_decoder()
    waited = round(encoder.delay_seconds * 24_000)
    assert encoder.push(AUDIO[: waited - 1]) == []
    (tokens,) = encoder.push(AUDIO[waited - 1 : waited])
    assert len(decoder.push(tokens)) == round((0.32 - decoder.delay_seconds) * 24_000)
    assert encoder.delay_seconds + decoder.delay_seconds < 1


@pytest.mark.parametrize("frames", [1, 2, 6, 24])
def test_without_vbr_a_bandwidth_holds_in_each_chunk(frames):
    codec = tiny_codec("mimi", num_codebooks=12, threshold=0.1, compression_rate=0.7, full_rate_layers=1, beam_size=2)
    chunks = encoded(codec, [4000], chunk_seconds=frames / 75, bandwidth=3, vbr=False)
    assert all(2400 <= codec.bitrate(each) <= 3000 for each in chunks[:-1])


@pytest.mark.parametrize("frames", [1, 2, 3, 4, 6, 10, 12, 13, 15, 24])
@pytest.mark.parametrize("bandwidth", [None, 4.4])
def test_no_length_of_chunk_is_worse_than_plain_rvq_at_its_bitrate(small, frames, bandwidth):
    audio, kbps = speech(72 * HOP), bandwidth or 8.64

    def coded(**options):
        encoder = small.live_encoder(frames / 75, **options)
        chunks = encoder.push(audio) + encoder.flush()
        latents = small.dequantize(lace_hf.from_codes(frame_codes(chunks)))
        return (latents - small.encode_latents(audio[None, None])).norm(), small.bitrate(chunks[0])

    (error, bitrate), (plain, _) = (
        coded(bandwidth=bandwidth, vbr=False),
        coded(compression_rate=1, num_quantizers=int(kbps / 0.75)),
    )
    assert error <= plain
    assert 1000 * kbps - 750 < bitrate <= 1000 * kbps


def test_a_given_rate_and_depth_stand_in_a_short_chunk(tiny):
    tokens = encoded(tiny, [10**6], chunk_seconds=0.04, compression_rate=0.5, num_quantizers=4)[0]
    assert (tokens.durations[0] > 0).sum(-1).tolist() == [2, 2, 1, 1]


def test_the_bundled_codec_stays_near_its_offline_sound_without_clicks(small):
    codec, audio = small, speech(144_000, 0)
    live, offline = round_trip(codec, audio, 0.32)[1], codec(audio[None, None]).audio_values[0, 0].numpy()
    pesq = SCORERS["pesq"](MetricModels())
    scores = [pesq(Pair(each, audio.numpy(), 24_000)).total for each in (live, offline)]
    assert scores[0] > scores[1] - 0.25
    edges = range(6 * HOP, 140_000, 24 * HOP)
    assert np.mean(jumps(live, edges, 40) - jumps(offline, edges, 40)) < 1


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (torch.tensor([0.0, torch.nan]), "NaN"),
        (AUDIO * 2**7, "full scale is 1"),
        (torch.full((9000,), 1e30), "full scale is 1"),
        (torch.zeros(100, 2), r"shape \(100, 2\)"),
        (np.zeros(100, np.int16), "int16"),
        (b"\0\0", "bytes"),
    ],
)
def test_an_encoder_goes_on_after_it_refused_a_chunk(codec, samples, message):
    encoder = codec.live_encoder()
    chunks = encoder.push(AUDIO[:15_000].numpy())
    with pytest.raises(ValueError, match=message):
        encoder.push(samples)
    chunks += encoder.push(AUDIO[15_000:]) + encoder.flush()
    assert frame_codes(chunks).equal(frame_codes(encoded(codec, [10**6])))
    with pytest.raises(ValueError, match="was flushed"):
        encoder.push(AUDIO)


def test_a_decoder_goes_on_after_it_refused_tokens(codec):
    chunks, decoder, clean = encoded(codec, [10**6]), codec.live_decoder(), codec.live_decoder()
    codes = lace_hf.expand_codes(chunks[0])
    parts = [decoder.push(chunks[0])]
    for tokens, message in [
        (chunks, "takes one LaceTokens"),
        (lace_hf.from_codes(codes + 32), "from 0 to 31"),
        (lace_hf.from_codes(codes[:, :2]), "so far had 4"),
        (lace_hf.from_codes(codes.expand(2, -1, -1)), "batch of one"),
        (LaceTokens(codes, torch.ones_like(codes), torch.tensor([24 * 1920])), "do not fit 24 frames"),
    ]:
        with pytest.raises(ValueError, match=message):
            decoder.push(tokens)
    parts += [*map(decoder.push, chunks[1:]), decoder.flush()]
    assert torch.cat(parts).equal(torch.cat([*map(clean.push, chunks), clean.flush()]))
    with pytest.raises(ValueError, match="was flushed"):
        decoder.push(chunks[0])


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), 31, "1"])
def test_a_bad_chunk_length_is_refused(tiny, seconds):
    with pytest.raises(ValueError, match="chunk_seconds must be"):
        tiny.live_encoder(seconds)


class Speaker(io.RawIOBase):
    """Notes when half a second of audio has come."""

    def __init__(self, enough):
        self.data, self.enough, self.has_played = bytearray(), enough, threading.Event()

    def write(self, data):
        self.data += data
        if len(self.data) > self.enough:
            self.has_played.set()
        return len(data)


@pytest.mark.parametrize(("backbone", "rate", "channels"), [("spectral", 44_100, 2), ("mimi", 24_000, 1)])
def test_pipes_pass_audio_on_before_the_input_ends(backbone, rate, channels):
    codec, second = tiny_codec(backbone), 2 * rate * channels
    samples = (speech(4 * rate)[:, None] * torch.tensor([30_000, 15_000][:channels])).short().numpy().tobytes()
    # The header of a recorder that does not know the length.
    head = b"RIFF\xff\xff\xff\xffWAVEfmt " + struct.pack("<IHHIIHH", 16, 1, channels, rate, second, 2 * channels, 16)
    head += b"data\xff\xff\xff\xff"
    (audio_out, audio_in), (lace_out, lace_in), speaker = os.pipe(), os.pipe(), Speaker(second // 2)

    def encode():
        with os.fdopen(audio_out, "rb") as source, os.fdopen(lace_in, "wb") as target:
            lace_hf.encode_file(source, target, codec, chunk_seconds=0.32)

    def decode():
        with os.fdopen(lace_out, "rb") as source:
            lace_hf.decode_file(source, speaker, codec)

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(encode), pool.submit(decode)]
        with os.fdopen(audio_in, "wb") as microphone:
            microphone.write(head + samples[: 2 * second])
            microphone.flush()
            played_early = speaker.has_played.wait(60)
            microphone.write(samples[2 * second :])
        [job.result() for job in jobs]
    assert played_early

    packed, decoded = io.BytesIO(), io.BytesIO()
    lace_hf.encode_file(io.BytesIO(head + samples), packed, codec, chunk_seconds=0.32)
    assert lace_hf.describe_file(io.BytesIO(packed.getvalue()))["block_frames"] == 24
    for start in (0, 2):
        lace_hf.decode_file(io.BytesIO(packed.getvalue()), decoded := io.BytesIO(), codec, start=start)
        audio = soundfile.read(io.BytesIO(decoded.getvalue()), dtype="int16")[0].ravel()
        heard = np.frombuffer(speaker.data[44 + start * second :], np.int16)
        np.testing.assert_allclose(audio, heard, atol=4)
