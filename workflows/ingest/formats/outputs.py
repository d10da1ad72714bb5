"""Writing blocks of columns as JSONL, Parquet or CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO, NamedTuple, cast

import msgspec
import numpy as np
import orjson

from ....schemas.settings.environment import SetupError
from ...text import as_cell
from .arrow import Column, arrow, parquet, values_of

# By name. A column of vectors is a numpy array of float32, with a row for each.
Table = dict[str, Column]

_encode = msgspec.json.Encoder(enc_hook=str).encode
# What Arrow raises for values that do not fit a type, or each other.
_MISFITS = (arrow.ArrowException, OverflowError, TypeError, ValueError)


class Layout(NamedTuple):
    """What must be known of a file before its first row is written."""

    types: Mapping[str, Any]  # Every column in order, with Arrow's type, or None for vectors.
    metadata: Mapping[str, str]


def widened(known: Any, column: Column) -> Any:
    """The type for both a column and its earlier blocks. If they have none, they become text."""
    try:
        own = _as_array(column).type
        schemas = [arrow.schema({"column": each}) for each in (known or own, own)]
        common = arrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except _MISFITS:
        return arrow.string()
    # Parquet cannot hold an object with no fields.
    return arrow.string() if "struct<>" in str(common) else common


def _as_array(column: Column) -> Any:
    if not isinstance(column, arrow.Array):
        return arrow.array(column, from_pandas=True)  # NaN stands for a gap.
    return column.dictionary_decode() if arrow.types.is_dictionary(column.type) else column


def without_rows(table: Table, places: Iterable[int]) -> Table:
    if not (dropped := set(places)):
        return table

    def rest(column: Column) -> Column:
        kept = [place for place in range(len(column)) if place not in dropped]
        if isinstance(column, arrow.Array):
            return column.take(arrow.array(kept, arrow.int64()))
        return [column[place] for place in kept]

    return {name: rest(column) for name, column in table.items()}


def _row_count(table: Table) -> int:
    return len(next(iter(table.values())))


def _rows(table: Table, names: Iterable[str]) -> Iterator[tuple[Any, ...]]:
    gap = [None] * _row_count(table)
    return zip(*(values_of(table.get(name, gap)) for name in names), strict=True)


def _as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    text = _encode(value)
    return None if text == b"null" else text.decode().strip('"')


def write_jsonl(file: BinaryIO, tables: Iterable[Table], layout: Layout) -> None:
    def as_json(value: object) -> object:
        if not isinstance(value, np.ndarray):
            return value
        vector = cast(Any, value)
        # As float64, so that a reader gets the very numbers that the gateway would send.
        return msgspec.Raw(orjson.dumps(vector.astype(float), option=orjson.OPT_SERIALIZE_NUMPY))

    for table in tables:
        for row in _rows(table, layout.types):
            file.write(_encode(dict(zip(layout.types, map(as_json, row), strict=True))) + b"\n")


def write_csv(file: BinaryIO, tables: Iterable[Table], layout: Layout) -> None:
    def cell(value: object) -> str:
        return as_cell(value) if isinstance(value, str) else _as_text(value) or ""

    for rows in chain([[layout.types]], (_rows(table, layout.types) for table in tables)):
        text = io.StringIO()
        csv.writer(text).writerows(map(cell, row) for row in rows)
        file.write(text.getvalue().encode())


def write_parquet(file: BinaryIO, tables: Iterable[Table], layout: Layout) -> None:
    typed = (_typed(table, layout) for table in tables if _row_count(table))
    if (first := next(typed, None)) is None:
        return
    # Vectors neither repeat nor compress, so trying only takes time.
    others = [name for name, kind in layout.types.items() if kind is not None]
    options = {
        "use_dictionary": others,
        "write_statistics": others,
        "compression": dict.fromkeys(others, "snappy"),
        "write_batch_size": 2**16,
    }
    # By its name, so that Arrow writes without waiting for Python's lock.
    with parquet.ParquetWriter(arrow.OSFile(file.name, "wb"), first.schema, **options) as writer:
        writer.write_table(first)
        del first
        for table in typed:
            writer.write_table(table)


def _typed(table: Table, layout: Layout) -> Any:
    def array(column: Column, kind: Any) -> Any:
        if column is None:
            return arrow.nulls(_row_count(table), kind)
        if kind is None:
            return arrow.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
        if isinstance(column, arrow.Array):
            with suppress(*_MISFITS):
                return column.cast(kind, safe=False)
        values = values_of(column)
        with suppress(*_MISFITS):
            return arrow.array(values, kind, from_pandas=True)
        try:
            return arrow.array([_fitted(each, kind) for each in values], kind, from_pandas=True)
        except _MISFITS as error:
            raise SetupError(f"A value does not fit in Parquet. Write JSONL: {error}") from None

    columns = {name: array(table.get(name), kind) for name, kind in layout.types.items()}
    return arrow.table(columns, metadata=layout.metadata)


def _fitted(value: Any, kind: Any) -> object:
    """A value of another kind than its column, as the column's."""
    types = arrow.types
    if value is None or types.is_string(kind) or types.is_large_string(kind):
        return _as_text(value)
    if types.is_struct(kind):
        return {each.name: _fitted(value.get(each.name), each.type) for each in kind}
    if types.is_list(kind) or types.is_large_list(kind):
        return [_fitted(each, kind.value_type) for each in value]
    return float(value) if types.is_floating(kind) else value


WRITERS: dict[str, Callable[[BinaryIO, Iterable[Table], Layout], None]] = {
    "jsonl": write_jsonl,
    "csv": write_csv,
    "parquet": write_parquet,
}
