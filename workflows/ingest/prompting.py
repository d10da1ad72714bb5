"""`carpool map`: a prompt for each row, made from its columns, and the answer beside them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...schemas.bodies.fingerprint import Json
from ...schemas.bodies.lenient import well_formed
from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ...schemas.planning.prompts import answer_text
from ...schemas.settings.environment import SetupError
from ...schemas.sources.templates import PROMPTS, Template
from .answered import Answered
from .formats.arrow import arrow
from .formats.blocks import Block, Columns
from .formats.outputs import Table
from .formats.sources import InMemory
from .job import Paths, Planned
from .output_schema import OutputSchema
from .reuse import is_lasting, key_of, stays_true
from .tables import TableJob


class MapJob(TableJob):
    """Asks a prompt for each row, into `out`, a .jsonl, .csv or .parquet file. Raises SetupError.

    `keep` names the columns to carry into `out`. None stands for all of them.
    """

    _sample: Plan  # Every row's request goes to its endpoint.

    def __init__(
        self,
        source: Paths | InMemory,
        out: Path,
        *,
        model: str,
        prompt: str,
        schema: Json | None = None,
        temperature: float | None = None,
        keep: Sequence[str] | None = None,
        format: str | None = None,
        encoding: str = "utf-8",
    ) -> None:
        self.model, self._temperature = model, temperature
        self._template = Template("--prompt", prompt, PROMPTS, variables=None)
        self._variables = tuple(sorted(self._template.reads))
        if not self._variables:
            raise SetupError("--prompt uses no column. Name one in double braces: {{ text }}")
        self._schema = None if schema is None else OutputSchema(schema)
        kept = None if keep is None else tuple(keep)
        super().__init__(
            source,
            out,
            wanted=Columns(needed=self._variables, keep=kept, advice="Check --prompt."),
            added=self._schema.types if self._schema else {"answer": arrow.string()},
            out_formats=("jsonl", "csv", "parquet"),
            format=format,
            encoding=encoding,
        )

    def _check(self, block: Block) -> None:
        for place, values in enumerate(zip(*block.needed, strict=True)):
            if all(_is_gap(each) or not str(each).strip() for each in values):
                block.bad.setdefault(place, "Every column that the prompt uses is empty")

    def plan(self, block: Block, planner: Planner, options: dict[str, Any]) -> Planned:
        dialect = planner.dialect_for(options["tenant"], self.model)
        url, body = dialect.prompt(self.model, "a", self._temperature)
        self._sample = planner.plan(wire.write_options(options | {"url": url}), wire.encode(body))
        self._name_model(self._sample)
        endpoint, schema = self._sample.target.generation, self._schema and self._schema.schema
        if schema:
            endpoint.with_schema(body, schema)  # Its refusal is no row's fault.
        # Equal prompts are asked once even if they are sampled, unless sharing is forbidden.
        share = None if self._sample.unshared == "never" else "always"
        resolved = wire.write_options(options | {"url": url, "share": share})

        def request(values: tuple[Any, ...]) -> bytes:
            given = (None if _is_gap(each) else each for each in values)
            text = self._template(dict(zip(self._variables, given, strict=True)))
            _, body = dialect.prompt(self.model, well_formed(text), self._temperature)
            return wire.encode(endpoint.with_schema(body, schema) if schema else body)

        planned = Planned(keys=[], plans=[], counts=[], lasting=is_lasting(self._sample))
        for place, values in enumerate(zip(*block.needed, strict=True)):
            if place not in block.bad:
                try:
                    planned.plans.append(plan := planner.plan(resolved, request(values)))
                    planned.keys.append(key_of(plan, f"{block.file}:{block.lines[place]}"))
                except Refusal as refusal:
                    block.bad[place] = str(refusal)
            planned.counts.append(int(place not in block.bad))
        return planned

    def _fill(self, answered: Answered) -> Table:
        answers = list(self.answers_of(answered).values())
        return {name: [each.get(name) for each in answers] for name in self.added}

    def answers_of(self, answered: Answered) -> dict[int, Json]:
        """The new fields of each row that succeeds, by its place."""
        answers: dict[int, Json] = {}
        for place in range(len(answered.block.lines)):
            if place in answered.failures:
                continue
            (reply,) = answered.replies(place)
            try:
                text = answer_text(self._sample, reply.body)
                fields = self._schema.fields_of(text) if self._schema else {"answer": text}
            except Refusal as refusal:
                answered.reject(place, refusal.fault)
                continue
            answers[place] = {name: fields.get(name) for name in self.added}
            if not stays_true(self._sample.target.generation, reply.body):
                answered.use_once(place)
        return answers


def _is_gap(value: object) -> bool:
    return value is None or value != value  # Only NaN differs from itself.
