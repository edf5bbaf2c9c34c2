"""`lace encode`, `decode`, `info` and `demo`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..atomic import check_free, open_output
from ..audio.listing import AUDIO_SUFFIXES, OUTPUT_FORMATS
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
    add_model,
    codec_options,
    input_of,
    model_files,
    output_of,
    recording_from,
)

_DEMO_FOLDER = Path("lace-demo")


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
    """Write a web page on which to hear what LACE does to a recording, or to a bundled clip of synthetic speech."""
    hint = "an audio or video file (default: the bundled clip)"
    parser.add_argument("recording", type=Path, nargs="?", help=hint)
    parser.add_argument("folder", type=Path, nargs="?", help=f"for index.html (default: {_DEMO_FOLDER})")
    add_model(parser)
    add_force(parser)
    add_device(parser)
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        from ..codec.defaults import file_options
        from ..codec.loading import load_codec
        from ..demo.page import page_of
        from ..demo.versions import read_excerpt, versions_of

        recording, folder = _demo_places(arguments.recording, arguments.folder)
        own_files = [recording] if recording else []
        page = folder / "index.html"
        clip_files = [] if recording else [folder / name for name in ("original.wav", "demo.lace", "decoded.wav")]
        for path in [*clip_files, page] if folder.exists() else []:
            check_free(path, arguments.force, own_files)

        codec = load_codec(arguments.model).to(arguments.device)
        options = file_options(codec.config, codec_options(arguments))
        excerpt = read_excerpt(recording or DEMO_CLIP, codec.config.sampling_rate)
        if not recording:
            excerpt = excerpt._replace(name="A clip of synthetic speech")
        folder.mkdir(parents=True, exist_ok=True)
        with open_output(page, arguments.force, own_files) as stream:
            versions = versions_of(excerpt, codec, options)
            model = codec.origin.partition("@")[0] or "a local model"
            stream.write(page_of(excerpt, versions, model, codec.config.frame_rate).encode())
        if not recording:
            _code_demo_clip(clip_files, codec, options, arguments.force)
        for path in [*clip_files, page]:
            print(f"{path.stat().st_size:>10,} bytes  {printable(str(path))}")
        print(f"\nTo listen, open {page.resolve().as_uri()} in a browser.")

    return run


def _demo_places(first: Path | None, second: Path | None) -> tuple[Path | None, Path]:
    """The recording and the folder. A lone argument may be either."""
    if first is not None and first.is_file():
        recording = first
        folder = second or _DEMO_FOLDER
    elif first is not None and (second or (first.suffix.lower() in AUDIO_SUFFIXES and not first.is_dir())):
        raise FileNotFoundError(f"There is no recording {first}.")
    else:
        recording = None
        folder = first or _DEMO_FOLDER
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. The page needs a folder.")
    return recording, folder


def _code_demo_clip(paths: list[Path], codec: Any, options: Any, overwrite: bool) -> None:
    from ..audio.reader import open_audio
    from ..audio.writer import AudioWriter
    from ..files.decoder import decode_file
    from ..files.description import describe_file
    from ..files.encoder import encode_file

    original, packed, decoded = paths
    with open_audio(DEMO_CLIP) as clip, open_output(original, overwrite) as stream:
        AudioWriter(stream, str(original), "wav", clip.properties).write(clip.chunks())
    encode_file(original, packed, codec, overwrite, options=options)
    decode_file(packed, decoded, codec, overwrite)
    print("The clip is synthetic speech: Piper's public-domain LJ Speech voice.\n")
    print(_summary(describe_file(packed)) + "\n")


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
