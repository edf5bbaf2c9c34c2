"""Peak memory and time of `lace tokenize` as a corpus grows. The corpus lists a folder's clips several times over."""

import argparse
import csv
import tempfile
import time
from pathlib import Path

from lace_hf.cli.main import run
from lace_hf.data.speech import load_speech
from lace_hf.data.token_sets import read_tokens
from lace_hf.utils.markdown import markdown_table

from .memory import in_new_processes, peak_megabytes
from .timing import hardware


def measure(data: str, model: str, copies: int) -> list[str]:
    rows = [[clip["audio"]["path"], clip["speaker_id"], clip["text_normalized"]] for clip in load_speech(data)]
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "metadata.csv").open("w", encoding="utf-8", newline="") as table:
            csv.writer(table).writerows([["file_name", "speaker_id", "text_normalized"], *rows * copies])
        start = time.perf_counter()
        run(["tokenize", folder, f"{folder}/tokens", "--model", model])
        elapsed, peak = time.perf_counter() - start, peak_megabytes()
        seconds = sum(read_tokens(f"{folder}/tokens")[0]["num_samples"]) / 24_000
    return [f"{len(rows) * copies:,}", f"{seconds / 3600:.1f}", f"{peak:.0f}", f"{seconds / elapsed:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of audio")
    parser.add_argument("--model", default="lace-small", help="a codec for 24 kHz")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    arguments = parser.parse_args()
    results = in_new_processes(measure, [(arguments.data, arguments.model, copies) for copies in arguments.copies])
    print(hardware(), markdown_table(["clips", "hours", "peak MB", "times real time"], results), sep="\n\n")
