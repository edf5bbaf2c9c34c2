"""`lace encode`, `decode`, `info` and `demo`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..atomic import check_free, open_output
from ..audio.listing import OUTPUT_FORMATS
from ..byte_io import PathOrFile
from ..format.contents import MAX_EXPANSION
from ..hub.bundled import DEFAULT_CODEC, DEMO_CLIP
from ..migrations import file_fault
from ..utils import printable
from .flags import (
    Action,
    add_codec_options,
    add_device,
    add_force,
    codec_options,
    input_of,
    model_files,
    output_of,
    recording_from,
)


def encode(parser: ArgumentParser) -> Action:
    """Compress a recording into a .lace file, or a folder into a folder."""
    parser.add_argument("input", help="an audio or video file, a folder, or - for standard input")
    parser.add_argument("output", help="the .lace file, a folder, or - for standard output")
    hint = f"a folder or a Hub id (default: {DEFAULT_CODEC}, or the model of the output folder's files)"
    parser.add_argument("--model", help=hint)
    hint = "stream: pass on each chunk of this length as soon as its audio has come"
    parser.add_argument("--chunk-seconds", type=float, metavar="S", help=hint)
    parser.add_argument("--track", type=int, metavar="N", help="which audio track to read, counted from 1")
    _add_keep_location(parser)
    add_force(parser)
    add_device(parser)
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        from ..codec.loading import load_codec
        from ..files import encoder
        from ..files.description import describe_file
        from ..files.folders import encode_folder, recorded_codec

        def choose(outputs: list[Path]) -> encoder.Encoding:
            recorded = None if arguments.model else recorded_codec(outputs)
            codec = (recorded or load_codec(arguments.model or DEFAULT_CODEC)).to(arguments.device)
            return encoder.Encoding.resolve(
                codec, codec_options(arguments), arguments.chunk_seconds, arguments.track, arguments.keep_location
            )

        source, target = _places(arguments)
        with recording_from(source):
            if _is_folder(source):
                print(encode_folder(source, Path(arguments.output), choose, arguments.force, model_files(arguments)))
                return
            encoder.encode(source, target, choose([]), arguments.force)
        if isinstance(target, Path):
            facts = describe_file(target)
            size = f"{facts['seconds']:.2f} s in {facts['bytes']:,} bytes, {_kbps(facts['bitrate'])}"
            print(f"{printable(str(target))}: {size}")

    return run


def decode(parser: ArgumentParser) -> Action:
    """Decode a .lace file into an audio file, or a folder into a folder."""
    parser.add_argument("input", help="the .lace file, a folder, or - for standard input")
    parser.add_argument(
        "output", help="the audio file, whose suffix chooses the format; a folder; or - for standard output"
    )
    parser.add_argument("--start", type=float, default=0.0, metavar="SECONDS", help="decode from here")
    parser.add_argument("--end", type=float, metavar="SECONDS", help="and up to here")
    parser.add_argument("--format", choices=OUTPUT_FORMATS, help="for a folder or standard output (default: wav)")
    parser.add_argument("--salvage", action="store_true", help="put silence in place of damage, and list it")
    hint = "refuse a file that asks for more samples than this for each of its bytes (default: %(default)s)"
    parser.add_argument("--max-expansion", type=float, default=MAX_EXPANSION, metavar="SAMPLES", help=hint)
    parser.add_argument("--model", help="a folder or a Hub id (default: the file's own, if it is bundled or cached)")
    _add_keep_location(parser)
    add_force(parser)
    add_device(parser)

    def run(arguments: Namespace) -> None:
        from ..codec.loading import load_codec
        from ..files import decoder
        from ..files.folders import decode_folder
        from ..files.progress import report_gaps
        from ..files.timeline import Request

        request = Request(
            arguments.start, arguments.end, arguments.salvage, arguments.max_expansion, arguments.keep_location
        )
        source, target = _places(arguments)
        with recording_from(source):
            codec = load_codec(arguments.model).to(arguments.device) if arguments.model else None
            find = decoder.codec_finder(codec, arguments.device)
            if _is_folder(source):
                kind = arguments.format or "wav"
                protected = model_files(arguments)
                print(decode_folder(source, Path(arguments.output), find, request, kind, arguments.force, protected))
            else:
                report_gaps(source, decoder.decode(source, target, find, request, arguments.force, arguments.format))

    return run


def info(parser: ArgumentParser) -> Action:
    """Check a .lace file and say what it holds."""
    parser.add_argument("input", help="the .lace file, or - for standard input")
    parser.add_argument("--json", action="store_true", help="print JSON")

    def run(arguments: Namespace) -> None:
        from ..files.description import describe_file

        if Path(arguments.input).is_dir():
            raise ValueError(f"{arguments.input} is a folder. `lace info` takes one .lace file.")
        facts = describe_file(input_of(arguments.input))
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
        from ..audio.reader import open_audio
        from ..audio.writer import AudioWriter
        from ..codec.defaults import file_options
        from ..codec.loading import load_codec
        from ..files.decoder import decode_file
        from ..files.description import describe_file
        from ..files.encoder import encode_file

        codec = load_codec(DEFAULT_CODEC)
        options = file_options(codec.config, codec_options(arguments))
        arguments.folder.mkdir(parents=True, exist_ok=True)
        paths = [arguments.folder / name for name in ("original.wav", "demo.lace", "decoded.wav")]
        original, packed, decoded = paths
        for path in paths:
            check_free(path, arguments.force)
        with open_audio(DEMO_CLIP) as clip, open_output(original, arguments.force) as stream:
            AudioWriter(stream, str(original), "wav", clip.properties).write(clip.chunks())
        encode_file(original, packed, codec, arguments.force, options=options)
        decode_file(packed, decoded, codec, arguments.force)
        print("The clip is synthetic speech: Piper's public-domain LJ Speech voice.\n")
        print(_summary(describe_file(packed)) + "\n")
        for path in paths:
            print(f"{path.stat().st_size:>9,} bytes  {path}")

    return run


def _add_keep_location(parser: ArgumentParser) -> None:
    parser.add_argument("--keep-location", action="store_true", help="copy the tags that say where it was recorded")


def _places(arguments: Namespace) -> tuple[Any, PathOrFile]:
    """The input and the output. What can be refused before a model loads is."""
    source = input_of(arguments.input)
    target = output_of(arguments.output)
    if _is_folder(source) and not isinstance(target, Path):
        raise ValueError("The input is a folder, so the output must be one. Standard output is not.")
    if not _is_folder(source) and isinstance(target, Path):
        check_free(target, arguments.force, [source, *model_files(arguments)])
    return source, target


def _is_folder(place: PathOrFile) -> bool:
    return isinstance(place, Path) and place.is_dir()


def _summary(facts: dict[str, Any]) -> str:
    channels = {1: "mono", 2: "stereo"}.get(facts["channels"], facts["layout"] or f"{facts['channels']} channels")
    depth = "float" if facts["depth"] == "float" else f"{facts['depth']}-bit"
    samples = f"{facts['num_samples']} {depth} samples"
    boundaries = "each with its own segments" if facts["layerwise"] else "with shared segments"
    rows = [
        ("audio", f"{facts['seconds']:.2f} s, {facts['sampling_rate']} Hz, {channels}, {samples}"),
        ("model", f"{facts['model'] or 'a local model'} (fingerprint {facts['fingerprint']})"),
        ("layers", f"{facts['num_quantizers']}, {boundaries} of up to {facts['max_duration']} frames"),
        ("frame rate", f"{facts['segment_rate']:.1f} segments/s per layer, from {facts['frame_rate']:.4g} frames/s"),
        ("bitrate", f"{_kbps(facts['bitrate'])} of tokens, {_kbps(facts['file_bitrate'])} as a file"),
    ]
    if facts["settings"].get("vbr"):
        rows.append(("pauses", "variable bitrate, with gain" if facts["has_gains"] else "variable bitrate"))
    if facts["channels"] > 1:
        rows.append(("streams", f"{facts['streams']:.2f} of {facts['channels']} were needed"))
    rows += [("tag", f"{name}: {value}") for name, value in facts["tags"].items()]
    if fault := file_fault(facts["settings"]):
        rows.append(("warning", f"This file {fault}."))
    return "\n".join(f"{name:<12}{printable(value)}" for name, value in rows)


def _kbps(bits_per_second: float) -> str:
    return f"{bits_per_second / 1000:.2f} kbps"
