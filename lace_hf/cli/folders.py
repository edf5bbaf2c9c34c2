"""`lace encode` and `decode` over a folder."""

import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from tqdm.auto import tqdm


def output_paths(files: list[Path], source: Path, target: Path, suffix: str) -> dict[Path, Path]:
    """Each file's place under `target`. Files that differ only in their suffix, or its case, keep it in their name."""
    names = [path.relative_to(source) for path in files]
    outputs = {name: name.with_suffix(suffix) for name in names}
    # Keeping a suffix can make a new clash: a.wav and a.mp3, beside a.wav.flac.
    while True:
        counts = Counter(str(output).casefold() for output in outputs.values())
        kept = {n: n.with_name(n.name + suffix) for n, output in outputs.items() if counts[str(output).casefold()] > 1}
        if kept.items() <= outputs.items():
            return {source / name: target / output for name, output in outputs.items()}
        outputs |= kept


def convert_all(paths: dict[Path, Path], convert: Callable[[Path, Path], None], overwrite: bool) -> str:
    """Convert each file that can be, and return a summary. If any could not, that is an error at the end."""
    wanted = {source: target for source, target in paths.items() if overwrite or not target.exists()}
    failures = 0
    for source, target in tqdm(wanted.items(), unit="file", delay=2):
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            convert(source, target)
        except (ValueError, OSError) as error:
            failures += 1
            tqdm.write(f"lace: {source} is left out. {error}", sys.stderr)
    summary = f"{len(wanted) - failures:,} of {len(paths):,} files written."
    if kept := len(paths) - len(wanted):
        summary += f" {kept:,} existed and were left as they are; --force replaces them."
    if failures:
        raise ValueError(f"{failures:,} could not be converted, as listed above. {summary}")
    return summary
