"""The checks that span a corpus's rows, and the account of what was read that ends every load."""

import array
import bisect
import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator

import numpy as np
from tqdm.auto import tqdm

from ..audio.cells import holds_audio
from ..audio.listing import AUDIO_SUFFIXES
from ..utils import counted, printable
from .layouts import Folder
from .rows import Reading, Row
from .splits import UNASSIGNED, listed

_RECENT_KEYS = 2**16
# Nobody would take these for audio.
_NOTES = {".txt", ".lab", ".md", ".json"}
_TABLES = {".csv", ".tsv", ".jsonl", ".parquet", ".scp", ".gz"}


class Account:
    """What was read of a corpus.

    Attributes:
        clips: Those of the latest pass.
    """

    def __init__(self, source: str, reading: Reading) -> None:
        self.source = source
        self.reading = reading
        self.clips = 0
        self.left_out: list[str] = []
        self._splits = ""
        self._totals = ""
        self._audio_files = 0
        self._has_files = False
        self.is_shown = False

    def note_splits(self, chosen: Collection[str], others: Collection[str]) -> None:
        self._splits = "" if list(chosen) == [UNASSIGNED] and not others else f", split {listed(chosen)}"
        self._audio_files *= not others
        if others and not self.is_shown:
            self.left_out.append(f"the split{'s' if len(others) > 1 else ''} {listed(sorted(others))}")

    def note_folder(self, folder: Folder) -> None:
        counts = folder.suffixes
        self._audio_files = sum(counts[suffix] for suffix in AUDIO_SUFFIXES)
        notes = _NOTES | _TABLES if any(part.table for part in folder.parts) else _NOTES
        self.left_out += [f"{counts[suffix]:,} {suffix}" for suffix in sorted(counts.keys() - AUDIO_SUFFIXES - notes)]
        self.left_out += [f"{error.filename}, which cannot be listed" for error in folder.unlisted]

    def checked(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows, in which an id that comes again gets `#2`, `#3` and so on."""
        ids = _Seen()
        open_files = _Seen()
        open_texts = _Seen()
        repeats: Counter[str] = Counter()
        speakers: set[str] = set()
        counts: Counter[str] = Counter()
        seconds = 0.0
        self.clips = 0
        last_path = None
        for row in rows:
            cell = row["audio"]
            name = row["id"]
            while ids.add(row["id"]):
                repeats[name] += 1
                row["id"] = f"{name}#{repeats[name] + 1}"
            if not cell.get("end") and "end" not in self.reading.columns and not holds_audio(cell):
                # This is what times that went unrecognised look like.
                file = cell["path"], str(cell.get("channels"))
                if open_files.add(file) > open_texts.add((file, row["text_normalized"])):
                    raise ValueError(
                        f"{cell['path']} has several texts, and nothing says where each ends. If the table has times, "
                        "name them with --columns start=NAME,end=NAME. If every text is for the whole file, give "
                        "--columns end="
                    )
            self.clips += 1
            self._has_files = self._has_files or not holds_audio(cell)
            speakers.add(row["speaker_id"])
            seconds += row.get("seconds") or np.nan
            counts["files"] += cell["path"] != last_path
            counts["without text"] += not row["text_normalized"]
            counts["of an unknown speaker"] += not row["speaker_id"]
            last_path = cell["path"]
            yield row

        totals = [counted(self.clips, "clip"), counted(len(speakers - {""}), "speaker")]
        totals += [] if np.isnan(seconds) else [f"{seconds / 3600:,.2f} hours"]
        totals += [f"{counts[what]:,} {what}" for what in ("without text", "of an unknown speaker") if counts[what]]
        totals += [f"{repeats.total():,} with a number added to an id that repeats"] if repeats else []
        self._totals = f": {', '.join(totals)}"
        self._audio_files -= counts["files"]

    def show(self) -> None:
        """Print the account, unless that has been done."""
        if self.is_shown:
            return
        self.is_shown = True
        fields = {"id": {"the file's path"}, "speaker_id": {"the file's folder"}} if self._has_files else {}
        origins = [f"{role} from {listed(sorted(own))}" for role, own in (fields | self.reading.fields).items()]
        left_out = self.left_out + ([counted(self._audio_files, "audio file")] if self._audio_files > 0 else [])
        lines = [f"{self.source}{self._splits}{self._totals or ', as a stream'}."]
        lines += [f"  Read: {'; '.join(origins)}."] if origins else []
        if self.reading.without_role and not {"text", "speaker_id"} <= self.reading.fields.keys():
            lines += [f"  Without a role, unless --columns gives one: {listed(sorted(self.reading.without_role))}."]
        lines += [f"  Left out: {'; '.join(left_out)}."] if left_out else []
        tqdm.write("\n".join(map(printable, lines)), sys.stderr)


class _Seen:
    """A set that keeps only 8 bytes of each key's hash, as a corpus may have many millions of clips."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older = array.array("q")

    def add(self, key: Hashable) -> bool:
        """Return whether it was there already."""
        value = hash(key)
        index = bisect.bisect_left(self._older, value)
        if value in self._recent or (index < len(self._older) and self._older[index] == value):
            return True
        self._recent.add(value)
        if len(self._recent) == _RECENT_KEYS:
            self._older.extend(self._recent)
            self._recent.clear()
            np.frombuffer(self._older, np.int64).sort(kind="stable")
        return False
