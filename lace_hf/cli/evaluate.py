"""`lace evaluate`, `reproduce` and `plot`. They import the `eval` extra only when they run."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..atomic import atomic_file, check_free
from ..codec.loading import load_codec
from ..data.audio import open_audio, read_mono
from ..extras import needs_extra
from ..report import results_table
from .options import Action, add_codec_options, add_device, add_force, add_model, codec_options

if TYPE_CHECKING:
    from ..evaluation.corpus import Corpus
    from ..evaluation.runner import Evaluator

_LONGEST_PLOT_SECONDS = 120


def evaluate(parser: ArgumentParser) -> Action:
    """Measure a model on a LibriTTS split or a folder of audio."""
    _add_evaluation(parser)
    parser.add_argument(
        "--json", type=Path, metavar="OUT", help="write the results here, resumably and with each clip's"
    )
    parser.add_argument("--gain-db", type=float, default=0.0, help="change the level before coding, and undo it after")
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        with needs_extra("eval"):
            from ..evaluation.runner import public_name
            from ..evaluation.systems import Codec

        codec = load_codec(arguments.model).to(arguments.device)
        system = Codec(codec, codec_options(arguments, codec.config), arguments.gain_db)
        system.describe()  # Refuses bad options before the scorers' models load.
        results = _evaluator(arguments).run(system, arguments.json, arguments.force)
        print(results_table({public_name(arguments.model): results}))

    return run


def reproduce(parser: ArgumentParser) -> Action:
    """Make one of the paper's tables or figures for any model, with plain RVQ and Opus beside it."""
    parser.add_argument("what", choices=["table1", "figure3", "figure4", "figure5"])
    _add_evaluation(parser)
    parser.add_argument("folder", type=Path, help="for the result and its numbers; a second run resumes from them")
    parser.add_argument(
        "--weights",
        type=_assignment,
        nargs="+",
        default=[],
        metavar="ROW=MODEL",
        help="another model for a row or curve",
    )
    parser.add_argument(
        "--bitrates", type=float, nargs="+", default=[2, 4, 6, 8.64, 12], metavar="KBPS", help="the points of figure3"
    )

    def run(arguments: Namespace) -> None:
        with needs_extra("eval"):
            from ..evaluation import analyses, comparisons, plots

        what, codec = arguments.what, load_codec(arguments.model).to(arguments.device)
        numbers = arguments.folder / what
        numbers.mkdir(parents=True, exist_ok=True)
        output = numbers.with_suffix(".md" if what.startswith("table") else ".png")
        check_free(output, arguments.force)
        if what in ("figure4", "figure5"):
            measure, draw = {
                "figure4": (analyses.residual_similarity, plots.plot_residual_similarity),
                "figure5": (analyses.quantization_errors, plots.plot_quantization_errors),
            }[what]
            values: Any = measure(codec, _corpus(arguments))
            _write(numbers / "values.json", json.dumps(values), arguments.force)
            _write(output, draw(values), arguments.force)
            return

        evaluator = _evaluator(arguments)
        others = {row: load_codec(name).to(arguments.device) for row, name in arguments.weights}
        if what == "table1":
            systems = comparisons.table_1(codec, evaluator.corpus, others)
        else:
            systems = comparisons.figure_3(
                codec, evaluator.corpus, others, [1000 * each for each in arguments.bitrates]
            )
        rows = {
            name: evaluator.run(system, numbers / f"{name}.json", arguments.force, name) for name, system in systems
        }
        table = results_table(rows, without=["rtf"])
        print(table)
        _write(output, table + "\n" if what == "table1" else plots.plot_rate_quality(rows), arguments.force)

    return run


def plot(parser: ArgumentParser) -> Action:
    """Draw a clip's spectrogram, with each layer's segments beneath it."""
    parser.add_argument(
        "input", type=Path, help=f"an audio file of up to {_LONGEST_PLOT_SECONDS} s; channels are mixed"
    )
    parser.add_argument("output", type=Path, help="a .png, .svg or .pdf file")
    add_model(parser)
    add_force(parser)
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        with needs_extra("eval"):
            from ..evaluation.plots import plot_segments

        check_free(arguments.output, arguments.force)
        with open_audio(arguments.input) as source:
            if source.frames > _LONGEST_PLOT_SECONDS * source.samplerate:
                raise ValueError(
                    f"{arguments.input} is longer than the {_LONGEST_PLOT_SECONDS} s that a plot can show."
                )
        codec = load_codec(arguments.model)
        config = codec.config
        audio = read_mono(arguments.input, config.sampling_rate)
        tokens = codec.encode(torch.from_numpy(audio)[None, None], **codec_options(arguments, config))
        figure = plot_segments(audio, config.sampling_rate, tokens.durations[0], config.frame_rate)
        _write(arguments.output, figure, arguments.force)

    return run


def _add_evaluation(parser: ArgumentParser) -> None:
    parser.add_argument("data", help="a folder of audio, or LibriTTS as a folder or a Hub id")
    parser.add_argument("--split", help="of LibriTTS (default: test.clean)")
    parser.add_argument("--limit", type=int, metavar="CLIPS", help="take this many, spread evenly")
    parser.add_argument(
        "--metrics", metavar="NAME,...", help="of wer, utmos, pesq, stoi, speaker_similarity (default: all)"
    )
    parser.add_argument("--asr-model", help="the Whisper for wer (default: openai/whisper-large-v3)")
    parser.add_argument("--speaker-model", help="for speaker_similarity (default: microsoft/wavlm-base-plus-sv)")
    parser.add_argument("--trust-remote-code", action="store_true", help="allow utmos, which runs code from GitHub")
    add_model(parser)
    add_force(parser)
    add_device(parser)


def _corpus(arguments: Namespace) -> "Corpus":
    from ..evaluation.corpus import Corpus

    return Corpus(arguments.data, arguments.split, arguments.limit)


def _evaluator(arguments: Namespace) -> "Evaluator":
    from ..evaluation.runner import Evaluator
    from ..evaluation.scorers import SCORERS, Judges

    models = {name: value for name in ("asr_model", "speaker_model") if (value := getattr(arguments, name))}
    judges = Judges(**models, trust_remote_code=arguments.trust_remote_code, device=str(arguments.device))
    metrics = [name.strip() for name in arguments.metrics.split(",")] if arguments.metrics else list(SCORERS)
    return Evaluator(_corpus(arguments), metrics, judges)


def _assignment(text: str) -> tuple[str, str]:
    row, _, model = text.partition("=")
    if not model:
        raise ArgumentTypeError(f"write ROW=MODEL, not {text!r}")
    return row, model


def _write(path: Path, content: Any, overwrite: bool) -> None:
    """Write text or a figure."""
    with atomic_file(path, overwrite) as partial:
        if isinstance(content, str):
            partial.write_text(content, encoding="utf-8")
        else:
            content.savefig(partial, dpi=130, format=path.suffix[1:].lower() or "png")
    print(f"Wrote {path}")
