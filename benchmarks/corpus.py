"""How soon a shard of a large corpus starts to code, and in how much memory. Each run has a process of its own."""

import argparse
import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from lace_hf.data.batches import ClipCoder
from lace_hf.data.token_sets import tokenize_corpus
from lace_hf.utils import markdown_table

from .timing import hardware, in_new_processes, peak_megabytes

SPANS_PER_RECORDING = 100
SPAN_SECONDS = 5.25
TEXT = "The birch canoe slid on the smooth planks, and then it sank in the river."


def write_manifest(manifest: Path, rows: int) -> None:
    """One in NeMo's form, whose recordings are empty files."""
    with manifest.open("w") as file:
        for row in range(rows):
            number, span = divmod(row, SPANS_PER_RECORDING)
            recording = manifest.with_name(f"{number:06}.flac")
            if not span:
                recording.touch()
            place = {"audio_filepath": str(recording), "offset": 6.5 * span, "duration": SPAN_SECONDS}
            print(json.dumps(place | {"speaker": str(number), "text": TEXT}), file=file)


def measure_start(manifest: Path, shard: str) -> list[str]:
    """A shard is stopped when it is about to code its first file, which includes the imports of a new process."""
    with patch.object(ClipCoder, "rows", side_effect=InterruptedError), suppress(InterruptedError):
        tokenize_corpus(manifest, manifest.with_name("tokens"), "lace-small", shard=shard)
    return [shard, f"{time.process_time():.1f}", f"{peak_megabytes():,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    results = []
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            manifest = Path(folder, "manifest.json")
            write_manifest(manifest, rows)
            # The first shard plans the files, and the other follows its plan.
            shards = in_new_processes(measure_start, [(manifest, shard) for shard in ("0/64", "63/64")])
        results += [[f"{rows:,}", f"{rows * SPAN_SECONDS / 3600:,.0f}", *each] for each in shards]
    print(hardware(), markdown_table(["rows", "hours", "shard", "CPU seconds", "peak MB"], results), sep="\n\n")


if __name__ == "__main__":
    main()
