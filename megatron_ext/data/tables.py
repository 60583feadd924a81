"""The documents of one Parquet file. Needs the `parquet` extra."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_ext.data.lines import DOCUMENT_LIMIT
from megatron_ext.util.errors import UsageError
from megatron_ext.util.extras import require

_ROWS_AT_ONCE = 256


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(5)
    return start[:4] == b"PAR1" and start[4:] < b" "  # text may begin with those four letters


def read_parquet(path: Path, column: str, advance: Callable[[int], object]) -> Iterator[str]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        if column not in (names := file.schema_arrow.names):
            raise UsageError(
                f'{path} has no column "{column}" (found: {", ".join(names[:10])}): '
                "choose one with --json-key"
            )
        row = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[column]):
            advance(path.stat().st_size * len(batch) // file.metadata.num_rows)
            for text in batch.column(0).to_pylist():
                row += 1
                if not isinstance(text, str):
                    raise UsageError(
                        f'{path}, row {row}: "{column}" must be a string, not {text!r:.40}'
                    )
                if len(text) > DOCUMENT_LIMIT:
                    raise UsageError(
                        f"{path}, row {row}: over {DOCUMENT_LIMIT:,} characters: split it"
                    )
                yield text
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is a damaged Parquet file: {error}") from None
