"""`carpool embed`: a request for each row's text, and a vector for each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.planning.inputs import each_input
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ...schemas.settings.environment import SetupError
from .answered import Answered
from .formats.blocks import Block, Columns
from .formats.outputs import Table
from .formats.sources import InMemory
from .ids import Ids
from .job import Paths, Planned
from .reuse import key_of
from .tables import TableJob
from .work import FAILED


class EmbedJob(TableJob):
    """Embeds texts into `out`, a .jsonl or .parquet file. Raises SetupError.

    `keep` names the columns to carry into `out`. None stands for all of them.
    """

    in_flight = 8192
    own_columns = ("id",)

    def __init__(
        self,
        source: Paths | InMemory,
        out: Path,
        *,
        model: str,
        text_column: str = "text",
        id_column: str | None = None,
        keep: Sequence[str] | None = (),
        dimensions: int | None = None,
        task_type: str | None = None,
        format: str | None = None,
        encoding: str = "utf-8",
    ) -> None:
        self.model, self.dimensions, self.task_type = model, dimensions, task_type
        self._ids: Ids | None = None
        self._vector_bytes = 0
        kept = None if keep is None else tuple(keep)
        super().__init__(
            source,
            out,
            wanted=Columns(needed=(text_column,), id=id_column, keep=kept),
            added={"embedding": None},
            out_formats=("jsonl", "parquet"),
            format=format,
            encoding=encoding,
        )

    def read(self) -> Iterator[Block]:
        yield from super().read()
        if self._ids:
            self._ids.finish()

    def _check(self, block: Block) -> None:
        self._ids = self._ids or Ids(several_files=len(self.files) > 1, notice=self.notices.append)
        self._ids.check(block)
        (texts,) = block.needed
        if set(map(type, texts)) != {str} or not all(map(str.strip, texts)):
            for place, given in enumerate(texts):
                texts[place], why = _as_text(given)
                if why:
                    block.bad.setdefault(place, why)
        if block.id_column != "id" and "id" in block.kept:
            raise SetupError(
                f"The output's id comes from {block.id_column!r}, so the column 'id' of "
                f"{block.file} cannot be kept too. Leave it out of --keep."
            )
        if block.id_column and block.id_column.casefold() == "id":
            block.kept.pop(block.id_column, None)
        block.kept = {"id": block.ids} | block.kept

    def plan(self, block: Block, planner: Planner, options: dict[str, Any]) -> Planned:
        dialect = planner.dialect_for(options["tenant"], self.model)
        if self.task_type and dialect.name != "gemini":
            raise SetupError(f"--task-type is for Gemini routes, and {self.model} is not on one")

        def request(texts: list[str]) -> tuple[str, bytes]:
            url, body = dialect.embed(self.model, texts, self.dimensions)
            for each in body["requests"] if self.task_type else ():
                each["taskType"] = self.task_type
            return url, wire.encode(body)

        url, body = request(["a"])
        sample = planner.plan(wire.write_options(options | {"url": url}), body)
        self._name_model(sample)
        endpoint = sample.target.embedding
        # A worker still asks for floats wherever base64 turns out not to work.
        shape = endpoint.base64_shape or endpoint.shape(msgspec.json.decode(body))
        resolved = wire.write_options(options | {"url": url, "packed": shape})

        def plans_of(places: list[int]) -> list[Plan]:
            """Together if they may be. If that is refused, in halves, to find the rows to blame."""
            try:
                if len(places) == 1 or not sample.unshared:
                    body = request([block.needed[0][place] for place in places])[1]
                    return each_input(planner.plan(resolved, body))
            except Refusal as refusal:
                if len(places) == 1:
                    block.bad[places[0]] = str(refusal)
                    return []
            return plans_of(places[: len(places) // 2]) + plans_of(places[len(places) // 2 :])

        rows = range(len(block.lines))
        places = [place for place in rows if place not in block.bad]
        plans = plans_of(places) if places else []
        ids = (block.ids[place] for place in places if place not in block.bad)
        return Planned(
            keys=list(map(key_of, plans, ids)),
            plans=plans,
            counts=[int(place not in block.bad) for place in rows],
        )

    def _name_model(self, plan: Plan) -> None:
        super()._name_model(plan)
        if self.task_type:
            self._metadata["carpool.task_type"] = self.task_type

    def _fill(self, answered: Answered) -> Table:
        return {"embedding": self.vectors_of(answered)}

    def vectors_of(self, answered: Answered) -> NDArray[np.float32]:
        """One for each row that succeeded."""
        sound = answered.entries["state"] != FAILED
        entries, places = answered.entries[sound], answered.places[sound]
        if not len(entries):
            return np.zeros((0, 0), np.float32)
        size = self._vector_bytes = self._vector_bytes or int(entries["size"][0])
        for odd in np.flatnonzero(entries["size"] != size)[:1]:
            raise SetupError(
                f"Line {answered.block.lines[places[odd]]} has a vector of "
                f"{entries['size'][odd] // 4} dimensions, and earlier ones have {size // 4}, so "
                f"the model has changed under its name. Run `carpool purge --model {self.model}`, "
                "then this command again."
            )
        return answered.work.vectors(entries)


def _as_text(given: object) -> tuple[str | None, str | None]:
    """The text, or else what is wrong with it."""
    if isinstance(given, bytes):  # Some writers do not mark their strings as such.
        try:
            given = given.decode()
        except UnicodeDecodeError:
            return None, "The text has a byte that is not utf-8"
    if given is None or given != given or (isinstance(given, str) and not given.strip()):
        return None, "The text is empty or missing"
    return (given, None) if isinstance(given, str) else (None, "The text is not a string")
