"""`lace tokenize` and `lace speak`."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from pathlib import Path

from ..atomic import check_free, open_output
from ..audio.listing import OUTPUT_FORMATS
from ..devices import launched_rank
from ..hub.bundled import DEFAULT_CODEC, MINI_VOICES
from ..utils import counted
from .flags import (
    PIPE,
    Action,
    add_batch_size,
    add_codec_options,
    add_corpus,
    add_device,
    add_force,
    codec_options,
    model_files,
    output_of,
)

_NAME_BOTH = "Name both the corpus and the folder for its tokens: lace tokenize DATA FOLDER"
_SYNTHETIC = {"comment": "Synthetic speech, made by lace-hf."}
_READING = ("split", "columns", "streaming", "shard")
_STORING = ("align", "flat", "max_seconds", "chunk_seconds", "channels", "clips_per_file", "batch_size")


def tokenize(parser: ArgumentParser) -> Action:
    """Turn speech into a data set of tokens. The defaults suit TTS: aligned, and but for Mimi rate 0.7 and anchor 2."""
    add_corpus(parser, "train")
    parser.add_argument("folder", type=Path, nargs="?", help="a new folder, or that of an earlier run")
    parser.add_argument("--streaming", action="store_true", help="read a Hub data set without storing it")
    hint = "cut longer recordings that have no text, and calls under --channels, at their pauses"
    parser.add_argument("--max-seconds", type=float, metavar="S", help=hint)
    parser.add_argument("--align", action=BooleanOptionalAction, help="union-align the layers (default: unless --flat)")
    hint = "store one sequence of ids for a language model too. The defaults are then the model's own, not aligned"
    parser.add_argument("--flat", action="store_true", help=hint)
    hint = "code each clip as a stream in chunks of this length, for a model that will listen live"
    parser.add_argument("--chunk-seconds", type=float, metavar="S", help=hint)
    hint = "keep so many channels of each recording in one sequence of flat ids, with a table's rows as its turns"
    parser.add_argument("--channels", type=int, default=1, metavar="N", help=hint)
    parser.add_argument("--clips-per-file", type=int, default=500, metavar="N", help="(default: %(default)s)")
    hint = "code only one of N parts, counted from 0; the set is whole when the last has ended"
    parser.add_argument("--shard", metavar="I/N", help=hint)
    add_batch_size(parser)
    hint = f"a folder or a Hub id (default: {DEFAULT_CODEC}, or the model of the run that is resumed)"
    parser.add_argument("--model", help=hint)
    add_device(parser)
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        if arguments.folder is None and not arguments.flat:
            raise ValueError(_NAME_BOTH)
        from ..codec.loading import load_codec, load_named_codec
        from ..data.token_folder import recorded_codec, what_is_missing
        from ..data.token_sets import tokenize_corpus

        if _only_upgrades(arguments):
            return
        if arguments.model or (name := recorded_codec(arguments.folder)) is None:
            codec = load_codec(arguments.model or DEFAULT_CODEC).to(arguments.device)
        else:
            codec = load_named_codec(name, str(arguments.folder)).to(arguments.device)
        options = codec_options(arguments)
        settings = {name: getattr(arguments, name) for name in (*_READING, *_STORING)}
        report = tokenize_corpus(arguments.data, arguments.folder, codec, **settings, **options)
        for name, reason in report.unreadable:
            _warn(f"clip {name} is left out. {reason}")
        if report.without_text:
            clips = counted(report.without_text, "clip")
            _warn(f"TTS needs texts, and {clips} had none. See docs/reference/data.md#corpora.")
        if arguments.shard is None and launched_rank()[1] == 1:
            print(f"{arguments.folder}: {counted(report.clips, 'clip')}")
            return
        missing = what_is_missing(arguments.folder)
        state = f"It still lacks {missing}, which other shards write" if missing else "It is whole"
        print(f"{arguments.folder}: {counted(report.clips, 'clip')} in this shard. {state}.")

    return run


def _only_upgrades(arguments: Namespace) -> bool:
    """Rewrite 0.2's flat ids, which needs neither the audio nor the codec. Return whether that was all to do."""
    from ..data.token_folder import finished_record, read_record, recorded_codec, upgrade_ids, what_is_missing

    folder = arguments.folder or Path(arguments.data)
    is_a_set = arguments.flat and recorded_codec(folder) is not None
    version = read_record(folder)["ids_version"] if is_a_set else None
    if arguments.folder is None and version is None:
        raise ValueError(_NAME_BOTH)
    if arguments.folder is not None and (version != 1 or what_is_missing(folder)):
        return False
    done = "were rewritten from its codes" if upgrade_ids(folder) else "are up to date"
    print(f"{folder}: its flat ids {done}. No audio was read, and it keeps its clips and options.")
    finished_record(folder)
    return True


def speak(parser: ArgumentParser) -> Action:
    """Say a text with a TTS model, sentence by sentence and in one voice."""
    parser.add_argument("text", help="what to say, or - to read it from standard input")
    hint = "the audio file, whose suffix chooses the format; or - for standard output, written as it is generated"
    parser.add_argument("output", help=hint)
    parser.add_argument("--format", choices=OUTPUT_FORMATS, help="for standard output (default: wav)")
    hint = "a folder or a Hub id (default: lace-small-tts if the voice is a recording, or else lace-mini-tts)"
    parser.add_argument("--model", help=hint)
    parser.add_argument("--voice", metavar="REF", help=f"a clip of 3 s or more, or one of {', '.join(MINI_VOICES)}")
    parser.add_argument("--seed", type=int, help="makes the speech repeatable")
    add_force(parser)
    add_device(parser)

    def run(arguments: Namespace) -> None:
        from ..audio.reader import read_mono
        from ..audio.samples import AudioProperties, Samples
        from ..audio.writer import AudioWriter
        from ..tts import synthesis
        from ..tts.loading import load_tts

        reference = arguments.voice and MINI_VOICES.get(arguments.voice.lower(), arguments.voice)
        sources = [reference] * bool(reference) + [sys.stdin.buffer] * (arguments.text == "-")
        target = output_of(arguments.output)
        if isinstance(target, Path):
            if arguments.format:
                raise ValueError("--format is for standard output. A file's suffix chooses its format.")
            check_free(target, arguments.force, sources + model_files(arguments))
        kind = target.suffix[1:] if isinstance(target, Path) else arguments.format or "wav"
        text = sys.stdin.buffer.read().decode("utf-8-sig") if arguments.text == "-" else arguments.text
        is_recording = reference and arguments.voice.lower() not in MINI_VOICES
        model = load_tts(arguments.model or ("lace-small-tts" if is_recording else "lace-mini-tts"))
        model = model.to(arguments.device)
        rate = model.config.codec_config.sampling_rate
        seconds = 0.0
        voice = read_mono(reference, rate) if reference else None

        parts = synthesis.speak(model, text, voice, arguments.seed, stream=arguments.output == PIPE)

        def spoken() -> Iterator[Samples]:
            nonlocal seconds
            for part in parts:
                seconds += len(part.audio) / rate
                if part.stop_reason == "length":
                    _warn(f"the model did not stop by itself on {part.text!r}. Try another --seed.")
                yield part.audio[:, None]

        private = [source for source in sources if source not in MINI_VOICES.values()]
        with open_output(target, arguments.force, private) as stream:
            AudioWriter(stream, arguments.output, kind, AudioProperties(rate, tags=_SYNTHETIC)).write(spoken())
        report = sys.stderr if arguments.output == PIPE else sys.stdout
        print(f"{arguments.output}: {seconds:.2f} s of synthetic speech", file=report)

    return run


def _warn(message: str) -> None:
    print(f"lace: warning: {message}", file=sys.stderr)
