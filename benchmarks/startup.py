"""The CPU time of short commands and programs, each in a new process, beside that in another checkout."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from lace_hf.hub.bundled import DEMO_CLIP
from lace_hf.utils import markdown_table

from .timing import hardware

_LOAD = "import lace_hf; from transformers import AutoModel; AutoModel.from_pretrained(lace_hf.SMALL_CODEC)"
# Python's arguments, and the exit status that they should give.
CASES = {
    "lace --help": (["-m", "lace_hf", "--help"], 0),
    "lace encode --help": (["-m", "lace_hf", "encode", "--help"], 0),
    "lace --version": (["-m", "lace_hf", "--version"], 0),
    "a usage error": (["-m", "lace_hf", "encode"], 2),
    "lace encode": (["-m", "lace_hf", "encode", "-f", str(DEMO_CLIP), "clip.lace"], 0),
    "lace info": (["-m", "lace_hf", "info", "clip.lace"], 0),
    "lace decode": (["-m", "lace_hf", "decode", "-f", "clip.lace", "clip.wav"], 0),
    "lace demo": (["-m", "lace_hf", "demo", "-f"], 0),
    "lace speak": (["-m", "lace_hf", "speak", "-f", "--seed", "0", "Good morning.", "spoken.wav"], 0),
    "import lace_hf": (["-c", "import lace_hf"], 0),
    "a codec from AutoModel": (["-c", _LOAD], 0),
}


def cpu_seconds(case: str, checkout: Path, folder: str) -> float:
    """Run a case in `folder`, with the package of `checkout`."""
    (arguments, status), before = CASES[case], os.times()
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    result = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode != status:
        raise SystemExit(f"{case} failed in {checkout}:\n{result.stderr}")
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def row(case: str, checkouts: list[Path], folder: str, rounds: int) -> list[str]:
    """The checkouts take turns, after a round that fills Python's and numba's caches."""
    times = [[cpu_seconds(case, checkout, folder) for checkout in checkouts] for _ in range(rounds + 1)]
    ours, *others = map(median, zip(*times[1:], strict=True))
    return [case, f"{ours:.2f}", *(f"{each:.2f}" for other in others for each in (other, ours / other))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another clone or worktree of lace-hf")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.against and not (arguments.against / "lace_hf/__main__.py").is_file():
        parser.error(f"{arguments.against} is not a checkout of lace-hf")
    checkouts = [Path(__file__).parents[1], *filter(None, [arguments.against])]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for case in CASES:
            rows.append(row(case, checkouts, scratch, arguments.rounds))
            print(f"{len(rows)}/{len(CASES)}", *rows[-1], sep="  ", file=sys.stderr)
    headings = ["case", "CPU time (s)", *["other checkout (s)", "ratio"] * bool(arguments.against)]
    print(hardware(), markdown_table(headings, rows), sep="\n\n")
