"""CPU time and peak memory as a corpus grows. Each run has a process of its own."""

import argparse
import csv
import importlib.util
import json
import tempfile
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import datasets

from lace_hf.cli.main import run
from lace_hf.data.batches import ClipCoder
from lace_hf.data.speech import load_speech
from lace_hf.data.token_sets import read_tokens, tokenize_corpus
from lace_hf.utils import markdown_table

from .memory import write_minutes
from .timing import hardware, in_new_processes, peak_megabytes

SPANS_PER_RECORDING = 100
SPAN_SECONDS = 5.25
TEXT = "The birch canoe slid on the smooth planks, and then it sank in the river."


def write_manifests(folder: Path, rows: int) -> None:
    """The same spans as NeMo's manifest, as CSV and as Lhotse's cuts. The recordings are empty files."""
    with (
        (folder / "nemo.json").open("w") as nemo,
        (folder / "table.csv").open("w") as table,
        (folder / "cuts.jsonl").open("w") as cuts,
    ):
        print("file_name,offset,duration,speaker,text", file=table)
        for row in range(rows):
            number, span = divmod(row, SPANS_PER_RECORDING)
            start = 6.5 * span
            path = folder / f"{number:06}.flac"
            if not start:
                path.touch()
            labels = {"duration": SPAN_SECONDS, "speaker": str(number), "text": TEXT}
            print(json.dumps({"audio_filepath": str(path), "offset": start} | labels), file=nemo)
            print(f'{path.name},{start},{SPAN_SECONDS},{number},"{TEXT}"', file=table)
            source = {"type": "file", "channels": [0], "source": str(path)}
            sizes = {"sampling_rate": 16_000, "num_samples": 10_400_000, "duration": 650.0}
            part = {"id": str(row), "recording_id": str(number), "start": 0.0, "channel": 0} | labels
            cut = {"id": str(row), "start": start, "duration": SPAN_SECONDS, "channel": 0, "supervisions": [part]}
            recording = {"id": str(number), "sources": [source]} | sizes
            print(json.dumps(cut | {"recording": recording, "type": "MonoCut"}), file=cuts)


def by_datasets(path: Path) -> Sized:
    return datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "cache"))  # type: ignore[no-any-return]


def by_lhotse(path: Path) -> Sized:
    return importlib.import_module("lhotse").CutSet.from_file(path).to_eager()  # type: ignore[no-any-return]


def measure_opening(label: str, read: Callable[[Path], Sized], path: Path) -> list[str]:
    before = peak_megabytes()
    start = time.process_time()
    rows = len(read(path))
    return [label, path.name, f"{rows:,}", f"{time.process_time() - start:.1f}", f"{peak_megabytes() - before:,.0f}"]


def measure_tokenizing(folder: Path, flags: list[str]) -> list[str]:
    start = time.process_time()
    run(["tokenize", str(folder), f"{folder}/tokens", *flags])
    elapsed = time.process_time() - start
    peak = peak_megabytes()
    rows = read_tokens(f"{folder}/tokens")[0]
    seconds = sum(rows["num_samples"]) / 24_000
    return [f"{len(rows):,}", f"{seconds / 3600:.1f}", f"{peak:,.0f}", f"{seconds / elapsed:.0f}"]


def opening(scratch: Path, arguments: argparse.Namespace) -> str:
    """Open a large manifest. `datasets` only parses it, and Lhotse is timed if it is installed."""
    write_manifests(scratch, arguments.rows)
    cases = [("load_speech", load_speech, scratch / name) for name in ("nemo.json", "table.csv", "cuts.jsonl")]
    peers = [("datasets", by_datasets, scratch / "nemo.json"), ("lhotse", by_lhotse, scratch / "cuts.jsonl")]
    cases += [peer for peer in peers if importlib.util.find_spec(peer[0])]
    results = in_new_processes(measure_opening, cases)
    return markdown_table(["reader", "file", "rows", "CPU seconds", "added MB"], results)


def measure_start(manifest: Path, shard: str) -> list[str]:
    """A shard is stopped when it is about to code its first file, which includes the imports of a new process."""
    with patch.object(ClipCoder, "rows", side_effect=InterruptedError), suppress(InterruptedError):
        tokenize_corpus(manifest, manifest.with_name("tokens"), "lace-small", shard=shard)
    return [shard, f"{time.process_time():.1f}", f"{peak_megabytes():,.0f}"]


def starting(scratch: Path, arguments: argparse.Namespace) -> str:
    """Start the first shard of a large manifest, which plans the files, and then another, which follows the plan."""
    results = []
    for rows in arguments.rows:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        write_manifests(folder, rows)
        shards = in_new_processes(measure_start, [(folder / "nemo.json", shard) for shard in ("0/64", "63/64")])
        results += [[f"{rows:,}", f"{rows * SPAN_SECONDS / 3600:,.0f}", *each] for each in shards]
    return markdown_table(["rows", "hours", "shard", "CPU seconds", "peak MB"], results)


def clips(scratch: Path, arguments: argparse.Namespace) -> str:
    """Tokenize a corpus that lists a folder's clips several times over."""
    speech = load_speech(arguments.data)
    rows = [[clip["audio"]["path"], clip["speaker_id"], clip["text_normalized"], arguments.seconds] for clip in speech]
    folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in arguments.copies]
    for folder, copies in zip(folders, arguments.copies, strict=True):
        with (folder / "metadata.csv").open("w", encoding="utf-8", newline="") as table:
            csv.writer(table).writerows([["file_name", "speaker_id", "text_normalized", "end"], *rows * copies])
    return _tokenizing(folders, arguments)


def recording(scratch: Path, arguments: argparse.Namespace) -> str:
    """Tokenize one recording, which repeats the demo, in pieces of up to 30 s."""
    folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in arguments.minutes]
    for folder, minutes in zip(folders, arguments.minutes, strict=True):
        write_minutes(folder / "talk.wav", minutes, 24_000)
    return _tokenizing(folders, arguments, "--max-seconds", "30")


def _tokenizing(folders: list[Path], arguments: argparse.Namespace, *more: str) -> str:
    flags = ["--model", arguments.model, *more]
    if arguments.layers:
        flags += ["--num-quantizers", arguments.layers]
    results = in_new_processes(measure_tokenizing, [(folder, flags) for folder in folders])
    return markdown_table(["rows", "hours", "peak MB", "times real time"], results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {
        each: commands.add_parser(each.__name__, help=each.__doc__) for each in (opening, starting, clips, recording)
    }
    for each, own in parsers.items():
        own.set_defaults(measure=each)
    parsers[opening].add_argument("--rows", type=int, default=1_000_000)
    parsers[starting].add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parsers[clips].add_argument("data", help="a folder of audio")
    parsers[clips].add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parsers[clips].add_argument("--seconds", type=float, help="take only the start of each clip, to save time")
    parsers[recording].add_argument("--minutes", type=int, nargs="+", default=[6, 60])
    for own in (parsers[clips], parsers[recording]):
        own.add_argument("--model", default="lace-small", help="a codec for 24 kHz")
        own.add_argument("--layers", help="how many of its layers to use (default: its own number)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(hardware(), arguments.measure(Path(scratch), arguments), sep="\n\n")


if __name__ == "__main__":
    main()
