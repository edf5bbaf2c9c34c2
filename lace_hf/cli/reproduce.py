"""`lace reproduce`. The `eval` extra is imported only to run."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..codec.loading import load_codec
from ..evaluation.report import results_table
from ..tts.loading import load_tts
from ..utils.atomic import atomic_file, check_free
from ..utils.extras import needs_extra
from .evaluate import add_evaluation, corpus_of, evaluator_of, speaker_of
from .options import Action


def reproduce(parser: ArgumentParser) -> Action:
    """Make one of the paper's tables or figures for any model, with plain RVQ and Opus beside it."""
    makers = {"table1": _table_1, "table2": _table_2, "figure3": _figure_3, "figure4": _figure_4, "figure5": _figure_5}
    parser.add_argument("what", choices=list(makers))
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
        "--bitrates", type=float, nargs="+", default=[2, 4, 6, 8.64, 12], metavar="KBPS", help="the points of figure3"
    )

    def run(arguments: Namespace) -> None:
        output = (arguments.folder / arguments.what).with_suffix(
            ".md" if arguments.what.startswith("table") else ".png"
        )
        if output.exists():
            check_free(output, arguments.force)
        with needs_extra("eval"):
            from ..evaluation.plots import save_figure

            result = makers[arguments.what](arguments)
        if isinstance(result, str):
            _write_text(output, result, arguments.force)
            print(result)
        else:
            save_figure(result, output, arguments.force)
        print(f"Wrote {output}")

    return run


def _table_1(arguments: Namespace) -> str:
    from ..evaluation.comparisons import table_1

    codec, others = _codecs(arguments)
    corpus = corpus_of(arguments)
    return results_table(_measure(table_1(codec, corpus, others), corpus, arguments), without=["rtf"])


def _table_2(arguments: Namespace) -> str:
    corpus = corpus_of(arguments)
    rows = (
        (row, speaker_of(load_tts(name).to(arguments.device), corpus, arguments))
        for row, name in arguments.weights or [("model", arguments.model)]
    )
    table = results_table(_measure(rows, corpus, arguments, for_tts=True))
    return f"{table}\n- The paper's listening tests (MOS and SMOS) are not reproduced."


def _figure_3(arguments: Namespace) -> Any:
    from ..evaluation.comparisons import figure_3
    from ..evaluation.plots import plot_rate_quality

    codec, others = _codecs(arguments)
    corpus = corpus_of(arguments)
    points = _measure(figure_3(codec, corpus, others, [1000 * kbps for kbps in arguments.bitrates]), corpus, arguments)
    print(results_table(points, without=["rtf"]))
    return plot_rate_quality(points)


def _figure_4(arguments: Namespace) -> Any:
    from ..evaluation.analyses import residual_similarity
    from ..evaluation.plots import plot_residual_similarity

    return plot_residual_similarity(_kept(residual_similarity(_codecs(arguments)[0], corpus_of(arguments)), arguments))


def _figure_5(arguments: Namespace) -> Any:
    from ..evaluation.analyses import quantization_errors
    from ..evaluation.plots import plot_quantization_errors

    return plot_quantization_errors(_kept(quantization_errors(_codecs(arguments)[0], corpus_of(arguments)), arguments))


def _codecs(arguments: Namespace) -> tuple[Any, dict[str, Any]]:
    others = {row: load_codec(name).to(arguments.device) for row, name in arguments.weights}
    return load_codec(arguments.model).to(arguments.device), others


def _measure(
    systems: Iterable[tuple[str, Any]], corpus: Any, arguments: Namespace, for_tts: bool = False
) -> dict[str, Any]:
    evaluator, numbers = evaluator_of(arguments, corpus, for_tts), _numbers(arguments)
    return {row: evaluator.run(system, numbers / f"{row}.json", arguments.force, row) for row, system in systems}


def _numbers(arguments: Namespace) -> Path:
    folder: Path = arguments.folder / arguments.what
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _kept(values: Any, arguments: Namespace) -> Any:
    _write_text(_numbers(arguments) / "values.json", json.dumps(values), arguments.force)
    return values


def _write_text(path: Path, text: str, overwrite: bool) -> None:
    with atomic_file(path, overwrite) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def _assignment(text: str) -> tuple[str, str]:
    row, _, model = text.partition("=")
    # The row also names its file of numbers.
    if not row or not model or Path(row).name != row:
        raise ArgumentTypeError(f"write ROW=MODEL, with no slash in ROW, not {text!r}")
    return row, model
