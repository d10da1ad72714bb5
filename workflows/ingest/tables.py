"""What `embed` and `map` have in common: a table in, and a table with more columns out."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from ...schemas.planning.plan import Plan
from ...schemas.settings.environment import SetupError
from .answered import Answered
from .formats.blocks import Block, Columns, plain_name
from .formats.files import FORMATS
from .formats.outputs import WRITERS, Layout, Table, widened, without_rows
from .formats.sources import InMemory, read_blocks
from .job import Job, Paths


class TableJob(Job):
    fatal_codes = ("model_not_found", "forbidden")
    own_columns: tuple[str, ...] = ()  # `_check` adds them, and they are always spelt like this.

    def __init__(
        self,
        source: Paths | InMemory,
        out: Path,
        *,
        wanted: Columns,
        added: dict[str, Any],
        out_formats: Collection[str],
        format: str | None,
        encoding: str,
    ) -> None:
        """`added` are the columns that the answers fill, as in `Layout.types`."""
        super().__init__(out)
        self.added, self._types = added, dict[str, Any]()
        self._metadata = {"carpool.version": version("carpool")}
        names = *(wanted.keep or ()), *self.own_columns
        self._spellings = {plain_name(name): name for name in names}
        if isinstance(source, Path | Sequence):
            self._find_files(source, format=format, encoding=encoding)
            blocks = chain.from_iterable(read_blocks(file, wanted) for file in self.files)
        else:
            blocks = source.blocks(wanted)
        self._format = FORMATS.get(out.suffix.lower(), "")
        if self._format not in out_formats:
            raise SetupError(f"--out must end in .{' or .'.join(out_formats)}")
        self._begin_reading(map(self._checked, blocks))

    def _checked(self, block: Block) -> Block:
        self._check(block)
        kept: Table = {}
        for name, column in block.kept.items():
            if name in self.added:
                raise SetupError(
                    f"{block.file} has a column {name!r}, and so would the answers. Rename one, "
                    "or name the columns to carry with --keep."
                )
            # Files that spell a column differently still fill the same one, if that is free.
            usual = self._spellings.setdefault(plain_name(name), name)
            is_taken = usual in block.kept or usual in kept or usual in self.added
            kept[name if is_taken else usual] = column
        block.kept = kept
        for name, column in without_rows(kept, block.bad).items():
            is_typed = self._format == "parquet"
            self._types[name] = widened(self._types.get(name), column) if is_typed else None
        return block

    @abstractmethod
    def _check(self, block: Block) -> None:
        """Mark the rows that cannot be used, and settle which columns are kept."""

    @abstractmethod
    def _fill(self, answered: Answered) -> Table:
        """The added columns, for the rows that succeed."""

    def _name_model(self, plan: Plan) -> None:
        self._metadata |= {"carpool.model": plan.lane.model, "carpool.route": plan.lane.route}

    def write(self, file: BinaryIO, blocks: Iterator[Answered]) -> None:
        def table(answered: Answered) -> Table:
            added = self._fill(answered)
            return without_rows(answered.block.kept, answered.failures) | added

        layout = Layout(types=self._types | self.added, metadata=self._metadata)
        WRITERS[self._format](file, map(table, blocks), layout)
