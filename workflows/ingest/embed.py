"""`carpool embed`: a request for each row's text, and a vector for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ...schemas.dialects.base import unpack
from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.planning.planner import Planner
from ...schemas.settings.environment import SetupError
from . import parquet
from .columns import Text
from .job import Asked, Finished
from .lines import Bad, begun
from .sources import FORMATS


@dataclass
class EmbedJob:
    file: Path
    out: Path
    rows: Iterator[Text | Bad]
    model: str
    dimensions: int | None
    task_type: str | None
    stoppers: tuple[str, ...] = ("model_not_found", "forbidden")
    keeps_failures: bool = False
    _numbered: bool = True

    @property
    def _format(self) -> str | None:
        return FORMATS.get(self.out.suffix.lower())

    def open(self) -> None:
        if self._format not in ("jsonl", "parquet"):
            raise SetupError("--out must end in .jsonl or .parquet")
        if self._format == "parquet":
            parquet.load()
        self.rows = begun(self.rows, self.file)

    def ask(
        self, planner: Planner, options: dict[str, Any], is_new: Callable[[str], bool]
    ) -> Iterator[Asked | Bad]:
        dialect = planner.dialect_for(options["tenant"], self.model)
        if self.task_type and dialect.name != "gemini":
            raise SetupError(f"--task-type is for Gemini routes, and {self.model} is not on one")

        def request(text: str) -> tuple[str, bytes]:
            url, body = dialect.embed(self.model, [text], self.dimensions)
            if self.task_type:
                body["requests"][0]["taskType"] = self.task_type
            return url, wire.encode(body)

        url, body = request("a")
        shape = planner.plan(wire.write_options(options | {"url": url}), body).shape
        resolved = wire.write_options(options | {"url": url, "packed": shape})
        for row in self.rows:
            if isinstance(row, Bad):
                yield row
                continue
            self._numbered &= isinstance(row.id, int) and abs(row.id) < 2**63
            try:
                yield Asked(row.line, row.id, [planner.plan(resolved, request(row.text)[1])])
            except Refusal as refusal:
                yield Bad(row.line, str(refusal), row.id)

    def write(self, file: BinaryIO, rows: Iterator[Finished]) -> None:
        vectors = self._vectors(rows)
        if self._format == "parquet":
            return parquet.write_parquet(file, vectors, self._numbered)
        for row_id, vector in vectors:
            file.write(wire.encode({"id": row_id, "embedding": unpack(vector)}) + b"\n")

    def _vectors(self, rows: Iterator[Finished]) -> Iterator[tuple[str | int, bytes]]:
        size = 0
        for row, answers, failure in rows:
            if failure:
                continue
            vector = answers[0].body
            if len(vector) != (size := size or len(vector)):
                raise SetupError(
                    f"Line {row.line} has a vector of {len(vector) // 4} dimensions, and earlier "
                    f"ones have {size // 4}, so the model has changed under its name. Run "
                    f"`carpool purge --model {self.model}`, then this command again."
                )
            yield msgspec.json.decode(row.id), vector
