"""Find changed bytes in a checkpoint's files.

A `.distcp` file is a sequence of zip archives, one for each shard. The index holds a hash of each,
so a rank checks just what it reads. A checkpoint of version 1 has only the archives' own CRCs,
which `torch.load` never checks, and which take several times as long to check.
"""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from megatron_ext.checkpoint.coverage import require_coverage
from megatron_ext.util.errors import UsageError

INDEX = ".metadata"
SHARD_SUFFIX = ".distcp"
BLOCK_BYTES = 1 << 19  # stays in the processor's cache
CHANGED = "has changed since it was saved"


class DamageError(UsageError):
    """One of a checkpoint's files is not as it was saved."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.path = path


def checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def read_index(folder: Path, *, check_coverage: bool = False) -> Any:
    """Read torch's `Metadata`, which says where each shard is, with a restricted unpickler."""
    from megatron.core.safe_globals import SafeDCPUnpickler

    with (folder / INDEX).open("rb") as file:
        try:
            index = SafeDCPUnpickler(file).load()
            if check_coverage:
                require_coverage(index)
        except Exception as error:  # a damaged pickle may fail in any way
            raise DamageError(folder / INDEX, f"is no index (cannot read it: {error})") from None
    return index


def hash_shard(folder: Path, place: Any) -> str:
    """Hash the shard at `place`, which is one of the index's `storage_data`."""
    digest, block = xxhash.xxh3_64(), memoryview(bytearray(min(place.length, BLOCK_BYTES)))
    with (folder / place.relative_path).open("rb") as file:
        file.seek(place.offset)
        for done in range(0, place.length, BLOCK_BYTES):
            digest.update(block[: file.readinto(block[: place.length - done])])
    return digest.hexdigest()


def check_shard(folder: Path, place: Any) -> None:
    """Raise `DamageError` unless the shard matches its hash or, if it has none, its CRCs."""
    stored = getattr(place, "xxh3", None)
    if not (stored == hash_shard(folder, place) if stored else _crcs_hold(folder, place)):
        problem = f"{CHANGED} (the shard at byte {place.offset} fails its checksum)"
        raise DamageError(folder / place.relative_path, problem)


def _crcs_hold(folder: Path, place: Any) -> bool:
    with (folder / place.relative_path).open("rb") as file:
        try:
            window: Any = _Window(file, place.offset, place.length)
            with zipfile.ZipFile(window) as archive:
                # torch leaves a member unread, without a word, if one bit marks it as a folder.
                marked = any(member.external_attr for member in archive.infolist())
                return not marked and archive.testzip() is None
        except Exception:  # damaged headers fail in many ways
            return False


def check_shard_files(folder: Path, names: Iterable[str]) -> None:
    """Check every shard in these files."""
    if wanted := set(names):
        for place in read_index(folder).storage_data.values():
            if place.relative_path in wanted:
                check_shard(folder, place)


class _Window(io.RawIOBase):
    """Presents a range of a file as a file.

    torch's own view will not do, since it seeks from the end in the wrong direction.
    """

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self._file, self._start, self._stop = file, start, start + length
        file.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._stop)[whence]
        return self._file.seek(max(origin + offset, self._start)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(self._stop - self._file.tell(), 0)
        return self._file.read(left if size < 0 else min(size, left))
