"""Reading a .lace file of any version, front to back."""

import math
from collections.abc import Iterator

from . import version1
from .contents import MAGIC, Block, Damage, Header, LaceFileError, Trailer
from .payloads import VERSIONS
from .records import Version2
from .scanner import Readable, Scanner
from .version1 import Version1

# Such as the newline that an editor or a transfer adds.
_MOST_BYTES_AFTER_END = 4096


class LaceReader:
    """Reads the header of a stream, and then, when it is iterated, each `Block` and the `Damage` between them.

    It holds about one block at a time, and never seeks.

    Args:
        name: What errors call the file.
    """

    def __init__(self, stream: Readable, name: str = "The file") -> None:
        self.name = name
        self._scanner = Scanner(stream)
        lead = self._scanner.get(0, len(version1.LEAD))
        try:
            self._file: Version1 | Version2 = (
                Version1(self._scanner) if lead == version1.LEAD else Version2(self._scanner)
            )
            if self._file.header is None and self._file.version == 1:
                # The number of the version may be what is damaged.
                self._file = Version2(self._scanner)
        except ValueError as error:
            raise LaceFileError(f"{name} has an invalid header. {error}") from error
        if self._file.header is None:
            self._check_single()
            raise LaceFileError(f"{name} {_why_no_header(lead)}.")
        self.header: Header = self._file.header
        self.version = self._file.version
        self.tags = self._file.tags

    @property
    def trailer(self) -> Trailer | None:
        """The length and the record of the source. Version 2 has them only once it has been read to its end."""
        return self._file.trailer

    @property
    def bytes_read(self) -> int:
        return self._scanner.bytes_read

    def __iter__(self) -> Iterator[Block | Damage]:
        frame = 0
        for item in self._contents():
            if isinstance(item, Damage) and item.stop is None:
                self._check_single()
                yield item
                return
            yield item
            frame = item.stop or frame
        rest = self._scanner.get(self._file.position, _MOST_BYTES_AFTER_END + 1)
        self._check_single()
        if MAGIC in rest or len(rest) > _MOST_BYTES_AFTER_END:
            yield Damage(frame, frame, "other data follows its end, and is not decoded")

    def blocks(self) -> Iterator[Block]:
        """Yield the blocks of a whole file. Any damage is an error."""
        for item in self:
            if isinstance(item, Damage):
                raise self.error(item)
            yield item

    def seconds(self, damage: Damage) -> tuple[float, float | None]:
        """When the damage starts and stops. Rounded outwards, they serve as the `end` and `start` of the rest."""
        start = damage.start
        rate = self.header.frame_rate
        stop = None if damage.stop is None else math.ceil(100 * damage.stop / rate - 1e-6) / 100
        return math.floor(100 * start / rate + 1e-6) / 100, stop

    def describe(self, damage: Damage) -> str:
        """Such as "from 4.80 to 9.60 s: a block is missing"."""
        start, stop = self.seconds(damage)
        if damage.stop == damage.start:
            return f"at {start:.2f} s: {damage.reason}"
        if stop is None:
            return f"after {start:.2f} s: {damage.reason}"
        return f"from {start:.2f} to {stop:.2f} s: {damage.reason}"

    def error(self, damage: Damage) -> LaceFileError:
        """The error to raise for this damage."""
        return LaceFileError(f"{self.name} is damaged {self.describe(damage)}. `lace decode --salvage` gives the rest.")

    def _contents(self) -> Iterator[Block | Damage]:
        try:
            yield from self._file.contents(self.header)
        except LaceFileError as error:
            raise LaceFileError(f"{self.name} is damaged. {error}") from error

    def _check_single(self) -> None:
        """Read to the end. Files that were joined may differ in model, rate and channels, so they make no one audio."""
        while self._scanner.reaches(self.bytes_read + 1):
            self._scanner.release(self.bytes_read)
        second = self._scanner.second_file
        if second is not None:
            raise LaceFileError(
                f"{self.name} is several .lace files that were joined. Take them apart, and decode each: "
                f"`head -c {second}` gives the first, and `tail -c +{second + 1}` the rest."
            )


def _why_no_header(lead: bytes) -> str:
    if not lead or not MAGIC.startswith(lead[: len(MAGIC)]):
        return f"is not a .lace file: it does not start with {MAGIC.decode()}"
    version = int.from_bytes(lead[len(MAGIC) :], "little")
    if version > max(VERSIONS):
        return f"has format version {version}. It is damaged, or needs a newer lace-hf"
    return "is truncated or damaged: it has no whole header"
