"""`lace evaluate`, `plot` and `listen`, with flags that `reproduce` shares. They import the extra only to run."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..atomic import atomic_file, check_free, keep_private
from ..devices import processes
from ..evaluation.listening.key import SCALES, Key
from ..evaluation.report import results_table
from ..utils import check_names, needs_extra
from .flags import (
    Action,
    add_batch_size,
    add_codec_options,
    add_corpus,
    add_device,
    add_force,
    add_model,
    codec_options,
    model_files,
)

if TYPE_CHECKING:
    from ..codec.modeling_lace_codec import LaceCodecModel
    from ..evaluation.corpus import Corpus
    from ..evaluation.runner import Evaluator
    from ..evaluation.systems import System
    from ..tts.modeling_lace_tts import LaceTTSForCausalLM

_LONGEST_PLOT_SECONDS = 120


def evaluate(parser: ArgumentParser) -> Action:
    """Measure a codec or a TTS model on a corpus."""
    add_evaluation(parser)
    parser.add_argument(
        "--json", type=Path, metavar="OUT", help="write the results here, resumably and with each clip's"
    )
    parser.add_argument("--gain-db", type=float, default=0.0, help="change the level before coding, and undo it after")
    parser.add_argument("--original", action="store_true", help="score the audio itself, at the model's sampling rate")
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        with evaluating():
            from ..evaluation.metrics import public_name
            from ..tts.loading import load_model
            from ..tts.modeling_lace_tts import LaceTTSForCausalLM

            model = load_model(arguments.model).to(arguments.device)
            corpus = corpus_of(arguments)
            system = batched(_system(model, corpus, arguments), arguments)
            evaluator = evaluator_of(arguments, corpus, for_tts=isinstance(model, LaceTTSForCausalLM))
            results = evaluator.run(system, arguments.json, arguments.force)
            label = "original" if arguments.original else public_name(arguments.model)
            if processes().is_main_process:
                print(results_table({label: results}))

    return run


@contextmanager
def evaluating() -> Iterator[None]:
    """The span of a command that needs the `eval` extra, and that `accelerate launch` may run in several processes."""
    with needs_extra("eval"):
        # Other modules would name the `train` extra for these two.
        import accelerate  # noqa: F401
        import datasets  # noqa: F401

        from ..evaluation import plots, runner  # noqa: F401
    state = processes()
    yield
    state.destroy_process_group()


def add_evaluation(parser: ArgumentParser) -> None:
    """Add the data, the model and the metrics."""
    add_corpus(parser, "test")
    parser.add_argument("--limit", type=int, metavar="CLIPS", help="take this many, spread evenly")
    add_model(parser)
    add_force(parser)
    add_device(parser)
    add_batch_size(parser)
    metrics = parser.add_argument_group("metrics (the default models are the paper's)")
    metrics.add_argument(
        "--metrics",
        metavar="NAME,...",
        help="any of wer, utmos, mos, pesq, stoi, speaker_similarity and voice_similarity (default: all that apply)",
    )
    metrics.add_argument("--asr-model", help="a Whisper or a CTC model for wer (default: openai/whisper-large-v3)")
    metrics.add_argument("--speaker-model", help="for speaker_similarity (default: microsoft/wavlm-base-plus-sv)")
    metrics.add_argument("--trust-remote-code", action="store_true", help="allow utmos, which runs code from GitHub")
    tts = parser.add_argument_group("TTS models")
    tts.add_argument("--candidates", type=int, default=10, help="samples per text (default: %(default)s)")
    tts.add_argument("--ranking-model", default="openai/whisper-small", help="picks among them (default: %(default)s)")
    tts.add_argument("--no-voice", action="store_true", help="give the model no reference utterance")


def corpus_of(arguments: Namespace) -> "Corpus":
    """The clips that the flags name."""
    from ..evaluation.corpus import Corpus

    with processes().local_main_process_first():
        return Corpus(arguments.data, arguments.split, arguments.limit, arguments.columns)


def batched(system: "System", arguments: Namespace) -> "System":
    """A codec with the batch size of the flags, and any other system as it is."""
    from ..data.batches import default_batch_size
    from ..evaluation.systems import Codec

    if not isinstance(system, Codec):
        return system
    return replace(system, batch_size=arguments.batch_size or default_batch_size(system.codec))


def evaluator_of(arguments: Namespace, corpus: "Corpus", for_tts: bool, **settings: Any) -> "Evaluator":
    """Load the metrics that the flags name."""
    from ..evaluation.metrics import SCORERS, MetricModels
    from ..evaluation.runner import Evaluator
    from ..evaluation.systems import TTS_METRICS

    possible = list(TTS_METRICS if for_tts else SCORERS)
    metrics = [name.strip() for name in arguments.metrics.split(",")] if arguments.metrics else possible
    metrics = [name for name in metrics if name not in ("bitrate", "frame_rate", "rtf")]  # Every run has these.
    check_names(metrics, possible, "TTS metric" if for_tts else "metric")
    models = {name: getattr(arguments, name) for name in ("asr_model", "speaker_model") if getattr(arguments, name)}
    metric_models = MetricModels(
        **models, **settings, trust_remote_code=arguments.trust_remote_code, device=str(arguments.device)
    )
    return Evaluator(corpus, metrics, metric_models)


def tts_system_of(model: "LaceTTSForCausalLM", corpus: "Corpus", arguments: Namespace) -> "System":
    """A TTS model under the protocol that the flags set."""
    from ..evaluation.systems import TextToSpeech

    return TextToSpeech(model, corpus, arguments.candidates, arguments.ranking_model, not arguments.no_voice)


def _system(model: "LaceCodecModel | LaceTTSForCausalLM", corpus: "Corpus", arguments: Namespace) -> "System":
    from ..codec.modeling_lace_codec import LaceCodecModel
    from ..evaluation.systems import Codec, Original
    from ..tts.modeling_lace_tts import LaceTTSForCausalLM

    config = model.config if isinstance(model, LaceCodecModel) else model.config.codec_config
    options = codec_options(arguments)
    if isinstance(model, LaceCodecModel) and not arguments.original:
        return Codec(model, options, arguments.gain_db)
    has_options = any(value is not None for value in options.values())
    if has_options or arguments.gain_db or arguments.batch_size not in (None, 1):
        raise ValueError(
            "Compression options, --gain-db and --batch-size are for a codec, not a TTS model or --original."
        )
    if isinstance(model, LaceTTSForCausalLM) and not arguments.original:
        return tts_system_of(model, corpus, arguments)
    return Original(config.sampling_rate)


def plot(parser: ArgumentParser) -> Action:
    """Draw a clip's spectrogram, and beneath it each layer's segments as `lace encode` writes them."""
    parser.add_argument(
        "input", type=Path, help=f"an audio file of up to {_LONGEST_PLOT_SECONDS} s; channels are mixed"
    )
    parser.add_argument("output", type=Path, help="a .png, .svg or .pdf file")
    add_model(parser)
    add_force(parser)
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        import soxr
        import torch

        from ..audio.reader import mix_down, open_audio
        from ..codec.defaults import file_options
        from ..codec.loading import load_codec

        with needs_extra("eval"):
            from ..evaluation.plots import plot_segments, save_figure

        check_free(arguments.output, arguments.force, [arguments.input, *model_files(arguments)])
        with open_audio(arguments.input) as source:
            samples = next(source.chunks(_LONGEST_PLOT_SECONDS + 1))
            rate = source.properties.sampling_rate
        if len(samples) > _LONGEST_PLOT_SECONDS * rate:
            raise ValueError(f"{arguments.input} is longer than the {_LONGEST_PLOT_SECONDS} s that a plot can show.")
        codec = load_codec(arguments.model)
        config = codec.config
        options = file_options(config, codec_options(arguments))
        audio = soxr.resample(mix_down(samples), rate, config.sampling_rate)
        tokens = codec.encode(torch.from_numpy(audio)[None, None], options=options)
        figure = plot_segments(audio, config.sampling_rate, tokens.durations[0], config.frame_rate)
        save_figure(figure, arguments.output, arguments.force)
        keep_private(arguments.output, [arguments.input])

    return run


def listen(parser: ArgumentParser) -> Action:
    """Make a blind listening test (MOS and SMOS) as a web page, and score what its raters send back."""
    steps = parser.add_subparsers(required=True, metavar="STEP")
    for step in (create, score):
        own = steps.add_parser(step.__name__, help=step.__doc__, description=step.__doc__)
        own.set_defaults(step=step(own), parser=own)
    return lambda arguments: arguments.step(arguments)


def create(parser: ArgumentParser) -> Action:
    """Write the folder that raters get, and the key that you keep."""
    parser.add_argument("folder", type=Path, help="a new folder, for the page and its audio")
    hint = "a folder of audio for each system, with the same file names in all; NAME=FOLDER names it"
    parser.add_argument("systems", nargs="+", metavar="SYSTEM", help=hint)
    parser.add_argument("--key", type=Path, required=True, help="a new file, which will tell which system is which")
    hint = "the voice that each utterance should have, under its name; adds SMOS"
    parser.add_argument("--reference", type=Path, metavar="FOLDER", help=hint)
    parser.add_argument("--only", choices=list(SCALES), help="ask only this question")
    parser.add_argument("--utterances", type=int, default=25, metavar="N", help="pick this many (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for that choice (default: %(default)s)")
    hint = "of every clip that raters get (default: %(default)s)"
    parser.add_argument("--sampling-rate", type=int, default=48_000, metavar="HZ", help=hint)

    def run(arguments: Namespace) -> None:
        with needs_extra("eval"):
            from ..evaluation.listening.creation import create_test

        key = create_test(
            arguments.folder,
            arguments.key,
            _named_folders(arguments.systems),
            arguments.reference,
            scales=arguments.only and [arguments.only],
            num_utterances=arguments.utterances,
            seed=arguments.seed,
            sampling_rate=arguments.sampling_rate,
        )
        counts = f"systems: {len(key.systems)}, utterances: {len(key.utterances)}, questions: {len(key.scales)}"
        print(f"Wrote {arguments.folder} ({counts}).")
        print(
            f"Give raters the whole folder; they open index.html. Keep {arguments.key} from them, and do not lose it."
        )

    return run


def score(parser: ArgumentParser) -> Action:
    """Give means, 95 percent intervals and paired t-tests from the raters' files."""
    parser.add_argument("ratings", type=Path, nargs="+", help="the files that raters saved, or folders of them")
    parser.add_argument("--key", type=Path, required=True, help="the key that was made with the test")
    parser.add_argument("--json", type=Path, metavar="OUT", help="write the results here too, with every score")
    add_force(parser)

    def run(arguments: Namespace) -> None:
        with needs_extra("eval"):
            from ..evaluation.listening.results import results_text, score_test
            from ..evaluation.listening.scores import rating_files

        key = Key.load(arguments.key)
        files = rating_files(arguments.ratings)
        if arguments.json:
            check_free(arguments.json, arguments.force, [arguments.key, *files])
        results = score_test(key, files)
        if arguments.json:
            with atomic_file(arguments.json, arguments.force, [arguments.key, *files]) as partial:
                partial.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        print(results_text(results))

    return run


def _named_folders(arguments: list[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for text in arguments:
        name, _, folder = text.partition("=")
        # A folder's own name may hold the sign, as in "rate=0.5".
        if Path(text).is_dir() or not (name and folder):
            name = Path(text).resolve().name
            folder = text
        if name in folders:
            raise ValueError(f"Two systems are called {name}. Name them as NAME=FOLDER.")
        folders[name] = Path(folder)
    return folders
