"""`lace encode`, `decode`, `info` and `demo`."""

import functools
import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import soundfile

from ..audio import AUDIO_SUFFIXES, OUTPUT_SUFFIXES, find_files
from ..codec.loading import load_codec, load_named_codec
from ..files.coding import decode_file, describe_file, encode_file, model_named_in
from ..hub.bundled import DEFAULT_CODEC, DEMO_CLIP
from ..utils.atomic import atomic_file, check_free
from .folders import convert_all, output_paths
from .options import Action, add_codec_options, add_device, add_force, add_model, codec_options


def encode(parser: ArgumentParser) -> Action:
    """Compress an audio file into a .lace file, or a folder into a folder."""
    parser.add_argument("input", type=Path, help="a WAV, FLAC, MP3, Ogg or other audio file, or a folder")
    parser.add_argument("output", type=Path, help="the .lace file, or a folder")
    add_model(parser)
    add_force(parser)
    add_device(parser)
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        paths = _paths(arguments, AUDIO_SUFFIXES, ".lace")
        codec = load_codec(arguments.model).to(arguments.device)
        options = codec_options(arguments, codec.config)
        codec.config.options(**options)
        convert: Any = functools.partial(encode_file, codec=codec, overwrite=arguments.force, **options)
        if paths:
            print(f"{arguments.output}: {convert_all(paths, convert, arguments.force)}")
            return
        convert(arguments.input, arguments.output)
        facts = describe_file(arguments.output)
        print(f"{arguments.output}: {facts['seconds']:.2f} s in {facts['bytes']:,} bytes, {_kbps(facts['bitrate'])}")

    return run


def decode(parser: ArgumentParser) -> Action:
    """Decode a .lace file into an audio file, or a folder into a folder."""
    parser.add_argument("input", type=Path, help="the .lace file, or a folder")
    parser.add_argument("output", type=Path, help="the audio file, whose suffix chooses the format, or a folder")
    parser.add_argument("--start", type=float, default=0.0, metavar="SECONDS", help="decode from here")
    parser.add_argument("--end", type=float, metavar="SECONDS", help="and up to here")
    formats = [suffix[1:] for suffix in OUTPUT_SUFFIXES]
    parser.add_argument("--format", choices=formats, help="for the files of a folder (default: wav)")
    parser.add_argument("--model", help="a folder or a Hub id (default: the model that the file names)")
    add_force(parser)
    add_device(parser)

    def run(arguments: Namespace) -> None:
        paths = _paths(arguments, (".lace",), f".{arguments.format or 'wav'}")
        if paths and arguments.force and arguments.input.resolve() == arguments.output.resolve():
            raise ValueError("In one folder, --force would replace the recordings with their decoded copies.")
        if arguments.format and not paths:
            raise ValueError("--format is for folders. For one file, the output's suffix chooses the format.")
        given = arguments.model and load_codec(arguments.model).to(arguments.device)
        named = functools.lru_cache(1)(lambda name: load_named_codec(name).to(arguments.device))

        def convert(source: Path, target: Path) -> None:
            codec = given or named(model_named_in(source))
            decode_file(source, target, codec, arguments.force, arguments.start, arguments.end)

        if paths:
            print(f"{arguments.output}: {convert_all(paths, convert, arguments.force)}")
        else:
            convert(arguments.input, arguments.output)

    return run


def info(parser: ArgumentParser) -> Action:
    """Check a .lace file and say what it holds."""
    parser.add_argument("input", type=Path, help="the .lace file")
    parser.add_argument("--json", action="store_true", help="print JSON")

    def run(arguments: Namespace) -> None:
        facts = describe_file(arguments.input)
        print(json.dumps(facts, indent=2) if arguments.json else _summary(facts))

    return run


def demo(parser: ArgumentParser) -> Action:
    """Compress and decode a short clip of synthetic speech with the bundled model."""
    parser.add_argument(
        "folder", type=Path, nargs="?", default="lace-demo", help="for the files (default: %(default)s)"
    )
    add_force(parser)
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        codec = load_codec(DEFAULT_CODEC)
        options = codec_options(arguments, codec.config)
        codec.config.options(**options)
        arguments.folder.mkdir(parents=True, exist_ok=True)
        paths = original, packed, decoded = [arguments.folder / n for n in ("original.wav", "demo.lace", "decoded.wav")]
        for path in paths:
            check_free(path, arguments.force)
        with atomic_file(original, arguments.force) as partial:
            soundfile.write(partial, *soundfile.read(DEMO_CLIP, dtype="int16"))
        encode_file(original, packed, codec, arguments.force, **options)
        decode_file(packed, decoded, codec, arguments.force)
        print("The clip is synthetic speech: Piper's public-domain LJ Speech voice.\n")
        print(_summary(describe_file(packed)) + "\n")
        for path in paths:
            print(f"{path.stat().st_size:>9,} bytes  {path}")

    return run


def _paths(arguments: Namespace, inputs: tuple[str, ...], output: str) -> dict[Path, Path] | None:
    """For a folder, the files with the `inputs` suffixes and their outputs. What can be refused early is."""
    if not arguments.input.is_dir():
        check_free(arguments.output, arguments.force)
        return None
    if arguments.output.exists() and not arguments.output.is_dir():
        raise NotADirectoryError(f"The input is a folder, so the output must be one. {arguments.output} is not.")
    return output_paths(find_files(arguments.input, inputs), arguments.input, arguments.output, output)


def _summary(facts: dict[str, Any]) -> str:
    channels = "mono" if facts["channels"] == 1 else f"{facts['channels']} channels"
    boundaries = "each with its own segments" if facts["layerwise"] else "with shared segments"
    rows = {
        "audio": f"{facts['seconds']:.2f} s, {facts['sampling_rate']} Hz, {channels}, {facts['num_samples']} samples",
        "model": f"{facts['model'] or 'a local model'} (fingerprint {facts['fingerprint']})",
        "layers": f"{facts['num_quantizers']}, {boundaries} of up to {facts['max_duration']} frames",
        "frame rate": f"{facts['segment_rate']:.1f} segments/s per layer, from {facts['frame_rate']:.4g} frames/s",
        "bitrate": f"{_kbps(facts['bitrate'])} of tokens, {_kbps(facts['file_bitrate'])} as a file",
    }
    return "\n".join(f"{name:<12}{value}" for name, value in rows.items())


def _kbps(bits_per_second: float) -> str:
    return f"{bits_per_second / 1000:.2f} kbps"
