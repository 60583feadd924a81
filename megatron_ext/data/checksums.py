"""`corpus.crc` has a CRC-32 for each block of a corpus's other files, so any part can be checked.

It holds little-endian uint32 values: the files in the order of their names, each block by block.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.util.errors import UsageError

CHECKSUM_FILE = "corpus.crc"
BLOCK_BYTES = 4096  # a page, so that checking a document reads no more from disk than using it
_BYTES_AT_ONCE = 1 << 22


class DamagedCorpusError(UsageError):
    """A corpus's bytes are not those that `sagpt prepare` wrote."""

    def __init__(self, message: str) -> None:
        # torch raises a loader worker's error again, with the worker's traceback as its message.
        super().__init__(message.rpartition(f"{type(self).__name__}: ")[2].strip())


def write_checksums(folder: Path) -> None:
    """Write the checksums of every file in `folder`."""
    files = sorted(folder.iterdir())
    with open(folder / CHECKSUM_FILE, "wb") as output:
        for path in files:
            with path.open("rb") as file:
                for chunk in iter(functools.partial(file.read, _BYTES_AT_ONCE), b""):
                    output.write(np.array(_block_sums(chunk), "<u4").tobytes())


class Checksums:
    """This class checks one corpus against its checksums, which it maps into memory."""

    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        self._folder = folder
        self.sizes = {name: sizes[name] for name in sorted(sizes) if name != CHECKSUM_FILE}
        counts = [-(-size // BLOCK_BYTES) for size in self.sizes.values()]
        sums = np.asarray(np.memmap(folder / CHECKSUM_FILE, "<u4", mode="r"))
        self._sums = dict(zip(self.sizes, np.split(sums, np.cumsum(counts)[:-1]), strict=True))

    def check(self, name: str, start: int, stop: int, read: Callable[[int, int], Any]) -> None:
        """Check the blocks that hold bytes `start` to `stop` of a file, which `read` returns."""
        stop = min(self.sizes[name], stop + -stop % BLOCK_BYTES)
        for offset in range(start - start % BLOCK_BYTES, stop, _BYTES_AT_ONCE):
            found = _block_sums(read(offset, min(stop, offset + _BYTES_AT_ONCE)))
            first = offset // BLOCK_BYTES
            recorded = self._sums[name][first : first + len(found)].tolist()
            if found != recorded:
                block = first + int(np.argmax(np.not_equal(found, recorded)))
                raise DamagedCorpusError(
                    f"the corpus is damaged or was changed: in {self._folder / name}, the block at "
                    f"byte {block * BLOCK_BYTES:,} does not match its checksum in {CHECKSUM_FILE}: "
                    "copy the corpus again, or run `sagpt prepare` again"
                )

    def check_ranges(
        self, name: str, starts: np.ndarray, stops: np.ndarray, read: Callable[[int, int], Any]
    ) -> None:
        """Check many short ranges, at a fraction of the cost of one `check` for each."""
        first, last, size = starts // BLOCK_BYTES, (stops - 1) // BLOCK_BYTES, self.sizes[name]
        blocks = list({*first.tolist(), *last.tolist()})
        for at in np.flatnonzero(last - first > 1):
            self.check(name, int(starts[at]), int(stops[at]), read)
        for block, recorded in zip(blocks, self._sums[name][blocks].tolist(), strict=True):
            start = block * BLOCK_BYTES
            if zlib.crc32(read(start, min(size, start + BLOCK_BYTES))) != recorded:
                self.check(name, start, start + 1, read)

    def check_file(self, name: str, start: int = 0, stop: int | None = None) -> None:
        """Read and check a file, by default all of it."""
        with open(self._folder / name, "rb") as file:

            def read(first: int, last: int) -> bytes:
                file.seek(first)
                return file.read(last - first)

            self.check(name, start, self.sizes[name] if stop is None else stop, read)


def _block_sums(chunk: Any) -> list[int]:
    view = memoryview(chunk)
    return [zlib.crc32(view[at : at + BLOCK_BYTES]) for at in range(0, len(view), BLOCK_BYTES)]
