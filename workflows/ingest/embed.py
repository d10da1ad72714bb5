"""`carpool embed`: a request for each row's text, and a vector for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ...schemas.dialects.embedding import unpack
from ...schemas.errors import Fault, Refusal
from ...schemas.events import wire
from ...schemas.planning.planner import Planner
from ...schemas.settings.environment import SetupError
from .formats import parquet
from .formats.columns import Columns
from .formats.lines import BadRow, with_first_row_read
from .formats.sources import FORMATS, read_texts
from .job import FinishedRow, PlannedRow, check_paths
from .work import Row, StoredReply


class EmbedJob:
    """Embeds a file of texts into `out`, a .jsonl or .parquet file. Raises SetupError."""

    fatal_codes: tuple[str, ...] = ("model_not_found", "forbidden")
    in_flight = 8192
    keeps_failures = False

    def __init__(
        self,
        file: Path,
        out: Path,
        *,
        model: str,
        text_column: str = "text",
        id_column: str | None = None,
        dimensions: int | None = None,
        task_type: str | None = None,
        format: str | None = None,
        encoding: str = "utf-8",
    ) -> None:
        self.file, self.out = file, out
        self.model, self.dimensions, self.task_type = model, dimensions, task_type
        self._numbered = True  # Every id so far fits in an int64.
        self._format = FORMATS.get(out.suffix.lower())
        check_paths(file, out)
        if self._format not in ("jsonl", "parquet"):
            raise SetupError("--out must end in .jsonl or .parquet")
        if self._format == "parquet":
            parquet.load()
        rows = read_texts(file, format, encoding, Columns(text=text_column, id=id_column))
        self._rows = with_first_row_read(rows, file)

    def plan_rows(
        self, planner: Planner, options: dict[str, Any], is_new: Callable[[str], bool]
    ) -> Iterator[PlannedRow | BadRow]:
        dialect = planner.dialect_for(options["tenant"], self.model)
        if self.task_type and dialect.name != "gemini":
            raise SetupError(f"--task-type is for Gemini routes, and {self.model} is not on one")

        def request(text: str) -> tuple[str, bytes]:
            url, body = dialect.embed(self.model, [text], self.dimensions)
            if self.task_type:
                body["requests"][0]["taskType"] = self.task_type
            return url, wire.encode(body)

        url, body = request("a")
        endpoint = planner.plan(wire.write_options(options | {"url": url}), body).target.embedding
        # A worker still asks for floats wherever base64 turns out not to work.
        shape = endpoint.base64_shape or endpoint.shape(msgspec.json.decode(body))
        resolved = wire.write_options(options | {"url": url, "packed": shape})
        for row in self._rows:
            if isinstance(row, BadRow):
                yield row
                continue
            self._numbered &= isinstance(row.id, int) and abs(row.id) < 2**63
            try:
                plan = planner.plan(resolved, request(row.text)[1])
                yield PlannedRow(line=row.line, id=row.id, plans=[plan])
            except Refusal as refusal:
                yield BadRow(row.line, str(refusal), id=row.id)

    def check(self, row: Row, answers: list[StoredReply]) -> Fault | None:
        return None  # A row has one vector. `write` compares their widths.

    def write(self, file: BinaryIO, rows: Iterator[FinishedRow]) -> None:
        vectors = self._vectors(rows)
        if self._format == "parquet":
            return parquet.write_parquet(file, vectors, self._numbered)
        for row_id, vector in vectors:
            file.write(wire.encode({"id": row_id, "embedding": unpack(vector)}) + b"\n")

    def _vectors(self, rows: Iterator[FinishedRow]) -> Iterator[tuple[str | int, bytes]]:
        size = 0
        for row, answers, failure in rows:
            if failure:
                continue
            vector = answers[0].body
            size = size or len(vector)
            if len(vector) != size:
                raise SetupError(
                    f"Line {row.line} has a vector of {len(vector) // 4} dimensions, and earlier "
                    f"ones have {size // 4}, so the model has changed under its name. Run "
                    f"`carpool purge --model {self.model}`, then this command again."
                )
            yield msgspec.json.decode(row.id), vector
