"""pyarrow has no types, so its objects are `Any` from here on."""

from typing import Any

import pyarrow
import pyarrow.parquet

arrow: Any = pyarrow
parquet: Any = pyarrow.parquet

# A list, or an Arrow array where the file gave the column a type.
Column = Any


def values_of(column: Column) -> list[Any]:
    """A column as values that JSON can hold."""
    if not isinstance(column, arrow.Array):
        return column
    if arrow.types.is_timestamp(column.type) or arrow.types.is_time(column.type):
        column = column.cast(arrow.string())  # Python's own have no nanoseconds.
    return column.to_pylist()
