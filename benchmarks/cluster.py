"""Tokenizes a corpus on a local Ray cluster of two workers, kills one midway, and compares with one process.

It needs `pip install ray`.
"""

import argparse
import importlib
import os
import signal
import tempfile
import time
from pathlib import Path

from lace_hf import tokenize_corpus
from lace_hf.data.token_sets import read_tokens

SHARDS = 4
CLIPS_PER_FILE = 10


def tokenize(corpus: str, folder: Path, shard: tuple[int, int]) -> int:
    """The guide's task, which also notes the process of each attempt."""
    with folder.with_name(f"shard-{shard[0]}").open("a") as attempts:
        print(os.getpid(), file=attempts)
    return tokenize_corpus(corpus, folder, "lace-small", shard=shard, clips_per_file=CLIPS_PER_FILE).clips


def on_ray(corpus: str, folder: Path) -> None:
    ray = importlib.import_module("ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    task = ray.remote(num_cpus=1, max_retries=5)(tokenize)
    pending = [task.remote(corpus, folder, (index, SHARDS)) for index in range(SHARDS)]
    while not (first := min(folder.glob("data/train-*"), default=None)):
        ray.get(ray.wait(pending, timeout=0.05)[0])  # This raises if a shard has failed.
    victim = int(first.stem.removeprefix("train-")) % SHARDS
    os.kill(int(folder.with_name(f"shard-{victim}").read_text()), signal.SIGKILL)
    print(f"Killed the worker of shard {victim} after its first file.")
    print("The shards' clips:", ray.get(pending))
    print("Their attempts:", [len(path.read_text().split()) for path in sorted(folder.parent.glob("shard-*"))])
    ray.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of at least 100 clips")
    corpus = str(parser.parse_args().data.resolve())
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        on_ray(corpus, Path(scratch, "ray"))
        print(f"That took {time.perf_counter() - start:.0f} s.")
        tokenize_corpus(corpus, Path(scratch, "alone"), "lace-small", clips_per_file=CLIPS_PER_FILE)
        shared, alone = (read_tokens(Path(scratch, name))[0].to_list() for name in ("ray", "alone"))
    print(f"{sum(a == b for a, b in zip(shared, alone, strict=True))} of {len(alone)} rows equal those of one process.")


if __name__ == "__main__":
    main()
