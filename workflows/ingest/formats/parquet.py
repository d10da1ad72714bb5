"""Reading and writing Parquet. pyarrow is an extra, and has no types."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO
from uuid import UUID

from ....schemas.settings.environment import SetupError
from .columns import Columns, Text, checked
from .lines import BadRow

_GROUP_BYTES = 16 * 2**20
_GROUP_ROWS = 20_000


def load() -> tuple[Any, Any]:
    try:
        return import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError:
        raise SetupError("Parquet needs pyarrow: pip install pyarrow") from None


def read_parquet(path: Path, wanted: Columns) -> Iterator[Text | BadRow]:
    arrow, parquet = load()
    try:
        # Unbuffered, a whole row group is read at once, and many files are one row group.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns = wanted.among(file.schema_arrow.names, path)
            names = list({name for name in columns if name})
            batches = file.iter_batches(1024, columns=names, use_threads=False)
            rows: Iterator[Any] = chain.from_iterable(each.to_pylist() for each in batches)
            for number, row in enumerate(rows, 1):
                row_id = _plain(row[columns.id]) if columns.id else number
                yield checked(number, row_id, _plain(row[columns.text]))
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Cannot read {path} as Parquet: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, bytes):  # Some writers do not mark their strings as such.
        return value.decode()
    return str(value) if isinstance(value, UUID | Decimal | date) else value


def write_parquet(file: BinaryIO, rows: Iterator[tuple[str | int, bytes]], numbered: bool) -> None:
    """Vectors are packed float32, all of one width. `numbered`: every id fits in an int64."""
    arrow, parquet = load()
    first = next(rows, None)
    if first is None:
        return
    size, rows = len(first[1]), chain([first], rows)
    id_type = arrow.int64() if numbered else arrow.string()
    schema = arrow.schema([("id", id_type), ("embedding", arrow.list_(arrow.float32(), size // 4))])
    # Vectors neither repeat nor compress, so trying only takes time.
    plain = {"use_dictionary": False, "compression": "none", "write_statistics": ["id"]}
    with parquet.ParquetWriter(file, schema, write_batch_size=2**16, **plain) as writer:
        while group := list(islice(rows, min(_GROUP_ROWS, 1 + _GROUP_BYTES // size))):
            ids = [row_id if numbered else str(row_id) for row_id, _ in group]
            data = arrow.py_buffer(b"".join(vector for _, vector in group))
            floats = arrow.Array.from_buffers(arrow.float32(), data.size // 4, [None, data])
            vectors = arrow.FixedSizeListArray.from_arrays(floats, size // 4)
            writer.write_table(arrow.table([arrow.array(ids, id_type), vectors], schema=schema))
