"""`lace reproduce`. The `eval` extra is imported only to run."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..atomic import atomic_file, check_free
from ..devices import processes
from ..evaluation.report import SEQUENCE_COSTS, results_table
from .evaluation import add_evaluation, batched, corpus_of, evaluating, evaluator_of, tts_system_of
from .flags import Action

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..evaluation.corpus import Corpus
    from ..evaluation.systems import System

_VALUES = "values.json"
_NOT_SHOWN = ("rtf", *SEQUENCE_COSTS)
_MODEL_SUFFIXES = (".bin", ".ckpt", ".json", ".pth", ".safetensors", ".yaml")


def reproduce(parser: ArgumentParser) -> Action:
    """Make one of the paper's tables or figures for any model, with plain RVQ and Opus beside it."""
    makers = {
        "table1": _table_1,
        "table2": _table_2,
        "figure3": _figure_3,
        "figure4": _figure_4,
        "figure5": _figure_5,
        "steps": _steps,
        "conversation": _conversation,
    }
    parser.add_argument(
        "what",
        choices=list(makers),
        help="steps is quality against the length of a sequence, and conversation what pauses and level cost",
    )
    add_evaluation(parser)
    parser.add_argument(
        "folder", type=Path, help="for the result and its numbers; an interrupted run resumes from them"
    )
    parser.add_argument(
        "--weights",
        type=_assignment,
        nargs="+",
        default=[],
        metavar="ROW=MODEL",
        help="another model for a row of table1 or a curve of figure3; the rows of table2",
    )
    parser.add_argument(
        "--bitrates",
        type=float,
        nargs="+",
        metavar="KBPS",
        help="the points of figure3 or steps (default: by the model)",
    )

    def run(arguments: Namespace) -> None:
        rows = [row for row, _ in arguments.weights]
        if len(set(rows)) < len(rows):
            raise ValueError(f"--weights names the row {max(rows, key=rows.count)} twice.")
        if arguments.batch_size not in (None, 1) and arguments.what not in ("table1", "figure3", "steps"):
            raise ValueError(f"--batch-size is for table1, figure3 and steps, not for {arguments.what}.")
        if rows and arguments.what in ("steps", "conversation"):
            raise ValueError(f"{arguments.what} compares methods on one model's weights, so it takes no --weights.")
        with evaluating():
            from ..evaluation.processes import on_main

            corpus = corpus_of(arguments)
            on_main(lambda: _check_outputs(arguments, corpus))
            made: Any = makers[arguments.what](arguments, corpus)
            on_main(lambda: _write(made if isinstance(made, tuple) else (made,), arguments))

    return run


def _table_1(arguments: Namespace, corpus: "Corpus") -> str:
    from ..evaluation.comparisons import table_1

    codec, others = _codecs(arguments)
    return results_table(_measure(table_1(codec, corpus, others), corpus, arguments), without=_NOT_SHOWN)


def _table_2(arguments: Namespace, corpus: "Corpus") -> str:
    from ..tts.loading import load_tts

    rows = (
        (row, tts_system_of(load_tts(name).to(arguments.device), corpus, arguments))
        for row, name in arguments.weights or [("model", arguments.model)]
    )
    table = results_table(_measure(rows, corpus, arguments, for_tts=True))
    return f"{table}\n- The paper's MOS and SMOS come from listening tests, which `lace listen` sets up."


def _figure_3(arguments: Namespace, corpus: "Corpus") -> "Figure":
    from ..evaluation.comparisons import figure_3
    from ..evaluation.plots import plot_rate_quality

    codec, others = _codecs(arguments)
    points = _measure(figure_3(codec, corpus, others, _bitrates(arguments)), corpus, arguments)
    if processes().is_main_process:
        print(results_table(points, without=_NOT_SHOWN))
    return plot_rate_quality(points)


def _figure_4(arguments: Namespace, corpus: "Corpus") -> "Figure":
    from ..evaluation.plots import plot_residual_similarity
    from ..evaluation.residuals import residual_similarity

    codec, _ = _codecs(arguments)
    densities = residual_similarity(codec, corpus)
    _save_values(densities, arguments)
    return plot_residual_similarity(densities)


def _figure_5(arguments: Namespace, corpus: "Corpus") -> "Figure":
    from ..evaluation.plots import plot_quantization_errors
    from ..evaluation.residuals import quantization_errors

    codec, _ = _codecs(arguments)
    errors = quantization_errors(codec, corpus)
    _save_values(errors, arguments)
    return plot_quantization_errors(errors)


def _steps(arguments: Namespace, corpus: "Corpus") -> tuple[str, "Figure"]:
    from ..evaluation.comparisons import steps
    from ..evaluation.plots import plot_steps

    codec, _ = _codecs(arguments)
    points = _measure(steps(codec, _bitrates(arguments)), corpus, arguments)
    return results_table(points, without=["rtf", "frame_rate"]), plot_steps(points)


def _conversation(arguments: Namespace, corpus: "Corpus") -> tuple[str, "Figure"]:
    from ..evaluation import conversation

    codec, _ = _codecs(arguments)
    evaluator = evaluator_of(arguments, corpus, for_tts=False, transcribes_references=True)
    tables = conversation.compare(codec, evaluator, _numbers(arguments), arguments.force)
    return tables, conversation.picture(codec, corpus)


def _bitrates(arguments: Namespace) -> list[float] | None:
    return arguments.bitrates and [1000 * kbps for kbps in arguments.bitrates]


def _codecs(arguments: Namespace) -> tuple[Any, dict[str, Any]]:
    from ..codec.loading import load_codec

    others = {row: load_codec(name).to(arguments.device) for row, name in arguments.weights}
    return load_codec(arguments.model).to(arguments.device), others


def _measure(
    systems: Iterable[tuple[str, "System"]], corpus: "Corpus", arguments: Namespace, for_tts: bool = False
) -> dict[str, Any]:
    evaluator = evaluator_of(arguments, corpus, for_tts)
    numbers = _numbers(arguments)
    return {
        row: evaluator.run(batched(system, arguments), numbers / f"{row}.json", arguments.force, row)
        for row, system in systems
    }


def _outputs(arguments: Namespace) -> list[Path]:
    if arguments.what.startswith("table"):
        suffixes = [".md"]
    elif arguments.what.startswith("figure"):
        suffixes = [".png"]
    else:
        suffixes = [".md", ".png"]
    return [_numbers(arguments).with_suffix(suffix) for suffix in suffixes]


def _numbers(arguments: Namespace) -> Path:
    return Path(arguments.folder, arguments.what)


def _check_outputs(arguments: Namespace, corpus: "Corpus") -> None:
    """Refuse before the work, not after it. The rows' own files are guarded by their journals."""
    models = [Path(name) for name in (arguments.model, *dict(arguments.weights).values())]
    values = [_numbers(arguments) / _VALUES] if arguments.what in ("figure4", "figure5") else []
    for path in filter(Path.exists, [*_outputs(arguments), *values]):
        in_models = (file for model in models for file in model.glob("*") if file.suffix in _MODEL_SUFFIXES)
        check_free(path, arguments.force, chain(in_models, corpus.files()))
    _numbers(arguments).mkdir(parents=True, exist_ok=True)


def _save_values(values: Any, arguments: Namespace) -> None:
    from ..evaluation.processes import on_main

    on_main(lambda: _write_text(_numbers(arguments) / _VALUES, json.dumps(values), arguments.force))


def _write(results: "tuple[str | Figure, ...]", arguments: Namespace) -> None:
    from ..evaluation.plots import save_figure

    for result, path in zip(results, _outputs(arguments), strict=True):
        if isinstance(result, str):
            _write_text(path, result, arguments.force)
            print(result)
        else:
            save_figure(result, path, arguments.force)
        print(f"Wrote {path}")


def _write_text(path: Path, text: str, overwrite: bool) -> None:
    with atomic_file(path, overwrite) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def _assignment(text: str) -> tuple[str, str]:
    row, _, model = text.partition("=")
    # The row also names its file of numbers.
    if not row or not model or Path(row).name != row:
        raise ArgumentTypeError(f"write ROW=MODEL, with no slash in ROW, not {text!r}")
    return row, model
