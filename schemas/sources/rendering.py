"""What webhooks and pipelines do alike with an event: split, filter, name and render it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from ..bodies.fingerprint import digest
from ..bodies.lenient import read_json, well_formed
from ..dialects import resolve
from ..dialects.values import obj
from ..errors import Refusal
from ..events.public import MAX_BODY_BYTES, MAX_CONTEXT_CHARS, MAX_NAME_CHARS
from ..settings.environment import SetupError
from ..settings.sources import EventSource
from .carried import Carried
from .payloads import number_of
from .templates import (
    FILTERS,
    NAMES,
    PROMPTS,
    VARIABLES,
    Body,
    Expression,
    Sandbox,
    Template,
    Variables,
    as_json,
    is_template,
)

MAX_EVENTS = 10_000
# A template may repeat a large part of a delivery in the request for each of its events.
MAX_RENDERED_BYTES = 2 * MAX_BODY_BYTES


class Renderer:
    """One source's templates. Its methods raise Refusal if an event does not fit them."""

    def __init__(
        self, setting: str, source: EventSource, variables: tuple[str, ...] = VARIABLES
    ) -> None:
        """Raises SetupError, which names the setting."""
        self._setting, self._variables, self.source = setting, variables, source
        self._check(source)
        self.options: dict[str, object] = {
            "tenant": source.tenant,
            "url": source.url,
            "workload": source.workload,
            "tier": source.tier,
        }
        self.body = Body(f"{setting}.body", source.body, variables=(*variables, "burst"))
        self._events = self._expression("events", source.events, NAMES)
        self._filter = self._expression("filter", source.filter, FILTERS)
        self.entity = self.name_template("entity", source.entity)
        self._version = self.name_template("version", source.version)
        self._context = {
            name: Template(f"{setting}.context.{name}", text, PROMPTS, variables=variables)
            for name, text in source.context.items()
        }
        parts = self.body, self._events, self._filter, self.entity, self._version
        self.reads = {
            name for part in (*parts, *self._context.values()) if part for name in part.reads
        }

    def _check(self, source: EventSource) -> None:
        try:
            target = resolve(source.url)
        except Refusal as refusal:
            raise SetupError(f"{self._setting}.url: {refusal}") from None
        if not target.model and not isinstance(source.body.get("model"), str):
            raise SetupError(f"{self._setting}.body needs a model")

    def _expression(self, name: str, text: str | None, sandbox: Sandbox) -> Expression | None:
        if not text:
            return None
        return Expression(f"{self._setting}.{name}", text, sandbox, variables=self._variables)

    def name_template(self, name: str, text: str | None) -> Template | None:
        """For a setting that tells events apart."""
        if text is None:
            return None
        if not is_template(text):
            why = "would be the same for every event. Write it as {{ payload.some_field }}"
            raise SetupError(f"{self._setting}.{name} {why}")
        return Template(f"{self._setting}.{name}", text, NAMES, variables=self._variables)

    def split(self, whole: Variables) -> list[Variables] | None:
        """The events of an array, up to `MAX_EVENTS` + 1. None if the whole is one event."""
        found = self._events(whole) if self._events else whole["payload"]
        if not isinstance(found, list):
            if self._events:
                raise self._events.misfit("The events are not an array")
            return None
        return [
            whole | {"payload": each, "event": type_of(each) or whole["event"]}
            for each in cast(list[Any], found)[: MAX_EVENTS + 1]
        ]

    def wants(self, variables: Variables) -> bool:
        return not self._filter or bool(self._filter(variables))

    def describe(self, variables: Variables) -> dict[str, object]:
        """The fields of the event's `Source` that the templates give."""
        source: dict[str, object] = {}
        if variables["event"]:
            source["event"] = short(variables["event"])
        if self.entity:
            source["entity"] = short(name_from(self.entity, variables))
        if self._version:
            source["version"] = number_of(name_from(self._version, variables))
            if source["version"] is None:
                raise self._version.misfit("The version is neither a number nor a time")
        if self._context:
            source["context"] = {
                name: _context_text(template, variables) for name, template in self._context.items()
            }
        return source

    def render(self, variables: Variables) -> bytes:
        """The request for an event on its own."""
        return self.body(variables | {"burst": [variables["payload"]]})

    def carry(self, variables: Variables, payload: str | None = None) -> Carried:
        """What a worker needs to render the event later. `payload` is its JSON, if known."""
        others = {name: variables[name] for name in sorted(self.body.reads - {"payload", "burst"})}
        return Carried(
            v=1,
            payload=payload or as_json(variables["payload"]),
            variables=as_json(others) if others else "",
        )

    def render_burst(self, events: Sequence[Carried]) -> bytes:
        """One request for these events. Every variable but `burst` is the last one's."""
        burst = [read_json(each.payload) for each in events]
        others: Variables = read_json(events[-1].variables) if events[-1].variables else {}
        return self.body(
            self._implied(events[-1], burst[-1]) | others | {"payload": burst[-1], "burst": burst}
        )

    def _implied(self, event: Carried, payload: object) -> Variables:
        """For variables that the template has begun to read since the event was carried."""
        return {"event": type_of(payload)}


def _context_text(template: Template, variables: Variables) -> str:
    text = well_formed(template(variables))
    if len(text) > MAX_CONTEXT_CHARS:
        raise template.misfit(f"The text is over {MAX_CONTEXT_CHARS:,} characters")
    return text


def type_of(payload: object) -> str:
    name = obj(payload).get("type") or obj(payload).get("event_type")
    return name if isinstance(name, str) else ""


def name_from(template: Template, variables: Variables) -> str:
    if name := template(variables).strip():
        return name
    raise template.misfit("The payload gives empty text")


def short(name: str) -> str:
    """Fit a name into an event, keeping distinct names distinct."""
    name = clean(name)
    return name if len(name) <= MAX_NAME_CHARS else f"{name[:128]}...{digest(name)}"


def clean(text: str) -> str:
    """A header may hold bytes that are not UTF-8, and a payload half an emoji."""
    return text.encode(errors="backslashreplace").decode()
