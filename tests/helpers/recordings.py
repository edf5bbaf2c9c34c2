"""Audio files as other programs write them."""

import io

import av
import numpy as np
import soundfile
import soxr

from lace_hf.audio.reader import open_audio
from tests.helpers.signals import speech


class Pipe(io.RawIOBase):
    """Cannot seek, and moves few bytes at a time."""

    def __init__(self, data=b""):
        self.data, self.position = bytearray(data), 0

    def readable(self):
        return True

    def writable(self):
        return True

    def read(self, size):
        part = bytes(self.data[self.position : self.position + min(size, 997)])
        self.position += len(part)
        return part

    def write(self, data):
        self.data += data[:997]
        return min(len(data), 997)


def voice(seconds=1.0, rate=24_000, start=6000):
    """`(samples,)` of speech at any rate."""
    return soxr.resample(speech(round(seconds * 24_000), start).numpy(), 24_000, rate)


def recording(samples, rate, muxer, encoder, layout="mono", tags=None, video=False, piped=False, bit_rate=0, **options):
    """The bytes that FFmpeg makes of `(samples,)` or `(samples, channels)`."""
    output = Pipe() if piped else io.BytesIO()
    with av.open(output, "w", muxer, container_options=options) as container:
        container.metadata.update(tags or {})
        if video:
            pictures = container.add_stream("mpeg4", 5, width=32, height=32)
        stream = container.add_stream(encoder, rate, layout=layout)
        if bit_rate:
            stream.codec_context.bit_rate = bit_rate
        if video:
            container.mux([*pictures.encode(av.VideoFrame(32, 32, "yuv420p")), *pictures.encode(None)])
        frame = av.AudioFrame.from_ndarray(np.float32(samples).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return bytes(output.data) if piped else output.getvalue()


def by_libsndfile(samples, rate, kind, subtype=None, **options):
    soundfile.write(content := io.BytesIO(), samples, rate, subtype, format=kind, **options)
    return content.getvalue()


def with_tracks(muxer, encoder, tracks, rate=48_000, delay=lambda seconds: 0):
    """A file of `(samples,)` tracks by their titles. A packet comes `delay` seconds after its time."""
    with av.open(output := io.BytesIO(), "w", muxer) as container:
        streams = [container.add_stream(encoder, rate, layout="mono") for _ in tracks]
        for stream, title in zip(streams, tracks, strict=True):
            stream.metadata["title"] = title
        for stream, samples in zip(streams, tracks.values(), strict=True):
            frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
            frame.sample_rate, frame.pts = rate, 0
            for packet in [*stream.encode(frame), *stream.encode(None)]:
                unit = float(packet.time_base)
                packet.pts = packet.dts = packet.pts + round(delay(packet.pts * unit) / unit)
                container.mux(packet)
    return output.getvalue()


def read_all(source, **options):
    """`(samples, channels)` and the properties, of bytes, a path or a file object."""
    with open_audio(io.BytesIO(source) if isinstance(source, bytes) else source, **options) as audio:
        return np.concatenate(list(audio.chunks(0.3))), audio.properties


def likeness(ours, theirs):
    """The correlation of two signals at the lag where it is largest. Some formats add samples at the start."""
    size = len(ours) + len(theirs)
    products = np.fft.irfft(np.fft.rfft(ours, size) * np.fft.rfft(theirs, size).conj())
    return products.max() / (np.linalg.norm(ours) * np.linalg.norm(theirs))
