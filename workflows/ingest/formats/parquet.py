"""Reading Parquet files, and Arrow's batches wherever they come from."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO
from urllib.parse import unquote

from ....schemas.settings.environment import SetupError
from .arrow import Column, arrow, parquet
from .blocks import BLOCK_ROWS, Block, Chosen, Columns
from .files import File

MAGIC = b"PAR1"

# Gives the values of a column that is not stored, for the rows at these places.
_Implied = dict[str, Callable[[range], Column]]


def parquet_blocks(file: File, data: BinaryIO, wanted: Columns) -> Iterator[Block]:
    if not data.seekable():  # Parquet is read from its end.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(data, copy)
            yield from parquet_blocks(file, copy, wanted)
        return
    try:
        # Unbuffered, a whole row group is read at once, and many files are one row group.
        with parquet.ParquetFile(data, buffer_size=2**20, pre_buffer=False) as table:
            stored: list[str] = table.schema_arrow.names
            implied = _pandas_index(table) | _partition_columns(file)
            implied = {name: each for name, each in implied.items() if name not in stored}
            chosen = wanted.among([*implied, *stored], file)
            used = [name for name in stored if name in (*chosen.needed, chosen.id, *chosen.keep)]
            batches = table.iter_batches(BLOCK_ROWS, columns=used, use_threads=False)
            yield from arrow_blocks(file, batches, chosen, implied)
    except (arrow.ArrowException, UnicodeDecodeError) as error:
        raise SetupError(f"Cannot read {file} as Parquet: {error}") from None


def arrow_blocks(
    file: object, batches: Iterable[Any], chosen: Chosen, implied: _Implied
) -> Iterator[Block]:
    places = range(0)
    for batch in batches:
        places = range(places.stop, places.stop + batch.num_rows)

        def column(name: str, batch: Any = batch, places: range = places) -> Column:
            return implied[name](places) if name in implied else batch.column(name)

        numbers = [place + 1 for place in places]
        yield chosen.block(file, column, lines=numbers, numbers=numbers, bad={})


def _pandas_index(table: Any) -> _Implied:
    """pandas stores an index of evenly spaced numbers as a note, and not as a column."""
    about: dict[str, Any] = table.schema_arrow.pandas_metadata or {}
    for index in about.get("index_columns", ()):
        match index:
            case {"name": str(name), "start": int(start), "stop": int(stop), "step": int(step)}:
                values = range(start, stop, step)
                # Another tool may have dropped rows and left the note as it was.
                if len(values) == table.metadata.num_rows:
                    return {name: partial(_part_of, values)}
            case _:
                continue
    return {}


def _part_of(values: range, places: range) -> Column:
    return arrow.array(values[places.start : places.stop], arrow.int64())


def _partition_columns(file: File) -> _Implied:
    """A data set that is split by a column has that column in its folders' names: `lang=en/`."""
    folders = file.path.relative_to(file.folder).parts[:-1] if file.folder else ()
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    values = {n: None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for n, v in pairs}
    return {name: lambda at, own=value: [own] * len(at) for name, value in values.items()}
