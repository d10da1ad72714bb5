"""A program's lists and data frames as a job's input, and with its answers beside them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from ....schemas.bodies.fingerprint import Json
from ....schemas.settings.environment import SetupError
from .arrow import arrow
from .blocks import BLOCK_ROWS, Block, Columns, Row
from .json_rows import object_blocks
from .parquet import arrow_blocks

_WHERE = "The input"


class GivenRows:
    """A program's rows as a job's input. Their ids are their positions."""

    def __init__(self, given: Any, *, lone_column: str) -> None:
        if isinstance(given, str | bytes | Mapping):
            raise SetupError("Give a list or a data frame, and not a single text or row")
        self._frame: Any = given if hasattr(given, "columns") else None
        self._dicts: list[Json] = []
        if self._frame is None:
            values: Iterable[Any] = given.to_pylist() if hasattr(given, "to_pylist") else given
            self._dicts = [_as_dict(each, lone_column) for each in values]
            self.names = list({name: None for each in self._dicts for name in each})
        else:
            self.names = list(map(str, getattr(given, "column_names", given.columns)))
        self.count = len(self._dicts if self._frame is None else self._frame)

    def blocks(self, wanted: Columns) -> Iterator[Block]:
        chosen = wanted.among(self.names, _WHERE)._replace(id=None)
        if self._frame is None:
            rows = (
                Row(line=n, number=n, size=0, value={key: each.get(key) for key in chosen.needed})
                for n, each in enumerate(self._dicts, 1)
            )
            blocks = object_blocks(_WHERE, rows, wanted)
        else:
            try:
                columns = {name: arrow.array(self._frame[name]) for name in chosen.needed}
            except arrow.ArrowException as error:
                raise SetupError(f"A column holds values of mixed kinds: {error}") from None
            batches = arrow.table(columns).combine_chunks().to_batches(BLOCK_ROWS)
            blocks = arrow_blocks(_WHERE, batches, chosen, {})
        return blocks

    def beside(self, columns: dict[str, list[Any]]) -> Any:
        """The rows as they were given, with these columns added."""
        frame = self._frame
        if frame is None:
            return [
                row | {name: values[place] for name, values in columns.items()}
                for place, row in enumerate(self._dicts)
            ]
        if hasattr(frame, "assign"):  # pandas
            return frame.assign(**columns)
        if hasattr(frame, "hstack"):  # Polars
            return frame.hstack(frame.__class__(columns))
        for name, values in columns.items():
            frame = frame.append_column(name, arrow.array(values))
        return frame


def _as_dict(row: object, lone_column: str) -> Json:
    if isinstance(row, Mapping):
        return dict(cast(Json, row))
    return {lone_column: str(row) if isinstance(row, str) else row}  # numpy has its own strings.
