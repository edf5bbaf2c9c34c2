"""Reading, writing and resampling audio."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]
AudioSource = str | os.PathLike[str] | Mapping[str, Any]
"""A path, or a cell of a `datasets` column of `Audio(decode=False)`."""

OUTPUT_SUFFIXES = (".aif", ".aiff", ".caf", ".flac", ".mp3", ".ogg", ".opus", ".w64", ".wav")
# libsndfile cannot read the last four. They count as audio so that they are reported, not passed over.
AUDIO_SUFFIXES = (*OUTPUT_SUFFIXES, ".au", ".oga", ".rf64", ".aac", ".m4a", ".webm", ".wma")
_MOST_SAMPLES = 2**48
_WRITE_SAMPLES = 32_768
# The suffixes that are not the name of a format of libsndfile, with their format and subtype.
_OTHER_SUFFIXES = {"AIF": ("AIFF", None), "OPUS": ("OGG", "OPUS")}


@contextmanager
def open_audio(source: AudioSource) -> Iterator[soundfile.SoundFile]:
    """Open audio to read all of it. A failure to do so is a `ValueError` that names it."""
    name, content = (source["path"], source["bytes"]) if isinstance(source, Mapping) else (source, None)
    with Path(name).open("rb", buffering=0) if content is None else io.BytesIO(content) as stream:
        try:
            # Given a Python file, libsndfile reads through callbacks, which swallow errors and Ctrl-C.
            with soundfile.SoundFile(stream.fileno() if content is None else stream, closefd=False) as audio:
                if audio.frames > _MOST_SAMPLES and audio.seekable():
                    raise ValueError(f"The header of {name} gives no length, as when written to a pipe. Save it again.")
                yield audio
                if audio.format == "MP3" and stream.seekable():
                    _check_nothing_is_left(stream, name)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"Cannot read {name} as audio: {error.error_string}") from error


def _check_nothing_is_left(stream: IO[bytes], name: object) -> None:
    """libsndfile stops at the length that an MP3 states or seems to have, without a word if there is more."""
    unread = -stream.tell() + stream.seek(0, os.SEEK_END)
    stream.seek(-min(unread, 160), os.SEEK_END)
    # Of the tags that follow the audio, only APE's is large. It ends in a footer with its name.
    if unread > 4096 and b"APETAGEX" not in stream.read():
        raise ValueError(f"{name} is longer than its header says, and would be cut short. Convert it to WAV or FLAC.")


def read_mono(source: AudioSource, sampling_rate: int) -> Samples:
    """`(samples,)` at `sampling_rate`, with the channels mixed down."""
    with open_audio(source) as audio:
        samples = audio.read(audio.frames, dtype="float32", always_2d=True)
        return soxr.resample(samples.mean(1), audio.samplerate, sampling_rate)


def find_files(folder: Path, suffixes: tuple[str, ...] = AUDIO_SUFFIXES) -> list[Path]:
    """The files in and under `folder` that have one of these suffixes, in any case. It is an error if there is none."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}.")
    files, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        # Hidden files are not the user's own. macOS, for one, puts a "._name" beside each file in an archive.
        folders[:] = sorted(n for n in folders if n[0] != "." and Path(parent, n).resolve() not in visited)
        files += [Path(parent, n) for n in names if n[0] != "." and Path(n).suffix.lower() in suffixes]
    if not files:
        raise FileNotFoundError(f"{folder} holds no files that end in {', '.join(suffixes)}.")
    return sorted(files)


def resampled_length(num_samples: int, from_rate: int, to_rate: int) -> int:
    """Rounded up, so that there and back never gives fewer samples than there were."""
    return -(-num_samples * to_rate // from_rate)


def resample_stream(chunks: Iterable[Samples], from_rate: int, to_rate: int, channels: int) -> Iterator[Samples]:
    """Resample `(samples, channels)` chunks. The output has `resampled_length` samples in all."""
    if from_rate == to_rate:
        yield from chunks
        return
    resampler = soxr.ResampleStream(from_rate, to_rate, channels)
    taken = given = 0
    for chunk in chunks:
        resampled = resampler.resample_chunk(np.ascontiguousarray(chunk))
        taken, given = taken + len(chunk), given + len(resampled)
        yield resampled
    # soxr rounds its length to the nearest sample, so one output sample's worth of silence makes sure of enough.
    silence = np.zeros((resampled_length(1, to_rate, from_rate), channels), dtype=np.float32)
    yield resampler.resample_chunk(silence, last=True)[: resampled_length(taken, from_rate, to_rate) - given]


@contextmanager
def create_audio(
    path: Path, sampling_rate: int, channels: int, num_samples: int = 0
) -> Iterator[Callable[[Samples], None]]:
    """Yield a function that appends to a new file, in the format of its suffix. WAV and FLAC get 16 bits.

    `num_samples` per channel, if known, is checked against what the format can hold.
    """
    suffix = path.suffix[1:].upper()
    kind, subtype = _OTHER_SUFFIXES.get(suffix, (suffix, None))
    if kind not in soundfile.available_formats() or kind == "RAW":
        raise ValueError(f"Cannot tell an audio format from the name {path.name}. End it in .wav, .flac, .ogg or .mp3.")
    if kind == "WAV" and 2 * channels * num_samples > 2**32 - 1024:
        raise ValueError(f"{path.name} would pass the 4 GB that a WAV file can hold. End it in .flac.")
    try:
        with (
            path.open("w+b", buffering=0) as file,
            soundfile.SoundFile(
                file.fileno(), "w", sampling_rate, channels, subtype, format=kind, closefd=False
            ) as audio,
        ):

            def write(samples: Samples) -> None:
                # libsndfile's Vorbis encoder overflows the stack on one long write.
                for start in range(0, len(samples), _WRITE_SAMPLES):
                    audio.write(samples[start : start + _WRITE_SAMPLES])

            yield write
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"Cannot write {path.name} with {channels} channels at {sampling_rate} Hz: {error.error_string}"
        ) from error
