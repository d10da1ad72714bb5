"""One configured pipeline: from a record of its source topic to the events for `requests`."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

from ..bodies.fingerprint import digest
from ..dialects import resolve
from ..dialects.endpoint import SharedAs
from ..errors import Refusal
from ..events import wire
from ..events.public import PIPELINE
from ..planning.planner import Planner
from ..settings.environment import SetupError
from ..settings.sources import Pipeline
from .carried import Carried, Origin, Unread
from .rendering import MAX_EVENTS, MAX_RENDERED_BYTES, Renderer, name_from, short
from .templates import VARIABLES, Variables, is_template
from .values import Value, read_value

# Below the default, so that a backlog yields the quota to callers who are waiting.
_PRIORITY = 1


class TopicEvent(NamedTuple):
    id: str
    source: dict[str, object]
    carried: Carried


class TopicRenderer(Renderer):
    def __init__(self, name: str, pipeline: Pipeline) -> None:
        """Raises SetupError, which names the setting."""
        super().__init__(f"pipelines.{name}", pipeline, variables=(*VARIABLES, "key"))
        if pipeline.body.get("stream") or resolve(pipeline.url).stream:
            raise SetupError(f"pipelines.{name}: a record holds a whole answer, so do not stream")
        self.name, self.pipeline, self.caller = name, pipeline, PIPELINE + name
        self.options["priority"] = _PRIORITY

    def events(self, origin: Origin, value: bytes | None) -> list[TopicEvent]:
        """The record's events, in order. What cannot be read becomes one that is `unread`."""
        try:
            read = read_value(value, self.pipeline.format)
            return self._events_of(origin, value or b"", read) if read else []
        except Refusal as refusal:
            return [self._unread(origin, value or b"", refusal)]
        except RecursionError:
            refusal = Refusal("invalid_request", "The value is nested too deeply")
            return [self._unread(origin, value or b"", refusal)]

    def check_route(self, planner: Planner) -> None:
        """Raises Refusal if no route serves its model, which would fail every record."""
        target = resolve(self.pipeline.url)
        model: str = target.model or self.pipeline.body["model"]
        if target.endpoint.shared_as is not SharedAs.NEVER and not is_template(model):
            planner.lane(self.pipeline.tenant, target.dialect.name, model, _PRIORITY)

    def encode(self, event: TopicEvent) -> tuple[bytes, bytes]:
        """The event's options, and its whole record."""
        given = {"kind": "event", "tenant": self.source.tenant, "source": event.source}
        options = wire.write_options(given)
        return options, wire.write_event(event.id, self.caller, options, wire.encode(event.carried))

    def _variables_of(self, origin: Origin) -> Variables:
        if self.reads.isdisjoint(("key", "headers")):
            return {}
        headers = {name.lower(): _text(given) for name, given in origin.headers}
        return {"key": _text(origin.key), "headers": headers}

    def _implied(self, event: Carried, payload: object) -> Variables:
        own = self._variables_of(event.origin) if event.origin else {}
        return super()._implied(event, payload) | own

    def _events_of(self, origin: Origin, value: bytes, read: Value) -> list[TopicEvent]:
        whole: Variables = {"payload": read.payload, "delivery": read.whole, "event": read.event}
        whole |= self._variables_of(origin)
        if read.deletes:
            return [self._tombstone(origin, value, whole)]
        if (parts := self.split(whole)) is None:
            return self._rendered(origin, value, whole, text=read.text)
        if len(parts) > MAX_EVENTS:
            raise Refusal("too_large", f"A record may hold {MAX_EVENTS:,} events")
        events, size = list[TopicEvent](), 0
        for part, variables in enumerate(parts):
            try:
                own = self._rendered(origin, value, variables, part=part)
            except Refusal as refusal:
                own = [self._unread(origin, value, refusal, part=part)]
            events += own
            size += sum(len(wire.encode(each.carried)) for each in own)
            if size > MAX_RENDERED_BYTES:
                why = f"The record's events come to over {MAX_RENDERED_BYTES >> 20} MiB"
                raise Refusal("too_large", why)
        return events

    def _rendered(
        self,
        origin: Origin,
        value: bytes,
        variables: Variables,
        *,
        text: str | None = None,
        part: int | None = None,
    ) -> list[TopicEvent]:
        if not self.wants(variables):
            return []
        about, carried = self.describe(variables), self.carry(variables, text)
        return [self._event(origin, value, about, carried, part)]

    def _tombstone(self, origin: Origin, value: bytes, variables: Variables) -> TopicEvent:
        """With no payload to name its entity, the key is the best guess at that."""
        about: dict[str, object] = {}
        if self.entity:
            about = _keyed(origin)
            with suppress(Refusal):
                about = {"entity": short(name_from(self.entity, variables))}
        return self._event(origin, value, about, Carried(v=1), part=None)

    def _unread(
        self, origin: Origin, value: bytes, refusal: Refusal, part: int | None = None
    ) -> TopicEvent:
        carried = Carried(v=1, unread=Unread(value=value, why=refusal.fault.message))
        return self._event(origin, value, {}, carried, part)

    def _event(
        self,
        origin: Origin,
        value: bytes,
        about: dict[str, object],
        carried: Carried,
        part: int | None,
    ) -> TopicEvent:
        # An offset alone identifies nothing: a topic can lose its end, or be made again.
        head = b"%b %d %b" % (origin.topic.encode(), origin.timestamp, origin.key or b"")
        check = crc32(value, crc32(head))
        event_id = f"{origin.partition}:{origin.offset}:{check:08x}"
        source = {"pipeline": self.name} | ({} if self.entity else _keyed(origin)) | about
        if part is not None:
            event_id, source["part"] = f"{event_id}#{part}", part
        source["delivery"], carried.origin = event_id, origin
        return TopicEvent(id=event_id, source=source, carried=carried)


def _keyed(origin: Origin) -> dict[str, object]:
    """The entity that a key stands for. Distinct keys must never give the same."""
    if origin.key is None:
        return {}
    with suppress(UnicodeDecodeError):
        if text := origin.key.decode():
            return {"entity": short(text)}
    return {"entity": digest("key", content=origin.key)}


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="backslashreplace")
