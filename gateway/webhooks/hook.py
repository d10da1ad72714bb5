"""One configured webhook: from a verified delivery to the requests for its events."""

from __future__ import annotations

from hashlib import sha256
from typing import Any, NamedTuple, cast

from ...schemas.bodies.fingerprint import digest
from ...schemas.dialects import resolve
from ...schemas.dialects.values import obj
from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.events.public import MAX_NAME_CHARS
from ...schemas.settings.environment import SetupError
from ...schemas.settings.sources import Webhook
from . import payloads
from .senders import Headers, sender_for
from .templates import FILTERS, NAMES, Body, Expression, Sandbox, Template, Variables, is_template

MAX_EVENTS = 10_000
_PINGS = ("ping", "v2.core.event_destination.ping")
_CREDENTIALS = ("authorization", "proxy-authorization", "cookie")


class Event(NamedTuple):
    variables: Variables
    delivery_id: str  # The sender's, or nothing.
    body_hash: str
    place: str = ""  # In the delivery's array, as `#3`.

    @property
    def name(self) -> str:
        return _short((self.delivery_id or self.body_hash) + self.place)


class Request(NamedTuple):
    id: str
    options: bytes
    body: bytes


class Hook:
    def __init__(self, name: str, hook: Webhook) -> None:
        """Raises SetupError, which names the setting."""
        self.name, self.tenant, self._setting = name, hook.tenant, f"webhooks.{name}"
        self._check(hook)
        self.sender = sender_for(name, hook)
        self._options = {"tenant": hook.tenant, "url": hook.url, "workload": hook.workload}
        self._body = Body(f"{self._setting}.body", hook.body)
        self._events = self._expression("events", hook.events, NAMES)
        self._filter = self._expression("filter", hook.filter, FILTERS)
        self._id = self._template("delivery_id", hook.delivery_id)
        self._entity = self._template("entity", hook.entity)
        self._version = self._template("version", hook.version)

        parts = self._body, self._events, self._filter, self._id, self._entity, self._version
        self._reads_headers = any("headers" in part.reads for part in parts if part)
        self._hidden = {*_CREDENTIALS, self.sender.header.lower()}
        signed = not self._from_headers(self._id) if self._id else self.sender.signs_id
        self._trusts_id = signed or self.sender.vouches_for_headers
        self._depends_on_headers = self._from_headers(self._body) or self._from_headers(
            self._entity
        )

    def _check(self, hook: Webhook) -> None:
        try:
            target = resolve(hook.url)
        except Refusal as refusal:
            raise SetupError(f"{self._setting}.url: {refusal}") from None
        if not target.model and not isinstance(hook.body.get("model"), str):
            raise SetupError(f"{self._setting}.body needs a model")
        if not (hook.secret_env or hook.secret_file):
            raise SetupError(f"{self._setting}.secret_env must name a variable")
        if hook.version and not hook.entity:
            raise SetupError(f"{self._setting}.version needs entity, whose events it orders")

    def _expression(self, name: str, source: str | None, sandbox: Sandbox) -> Expression | None:
        return Expression(f"{self._setting}.{name}", source, sandbox) if source else None

    def _template(self, name: str, source: str | None) -> Template | None:
        if source is None:
            return None
        if not is_template(source):
            why = "would be the same for every event. Write it as {{ payload.some_field }}"
            raise SetupError(f"{self._setting}.{name} {why}")
        return Template(f"{self._setting}.{name}", source, NAMES)

    def _from_headers(self, template: Template | Body | None) -> bool:
        if template is None:
            return False
        reads = template.reads
        return "headers" in reads or ("event" in reads and bool(self.sender.event_header))

    def read(
        self, headers: Headers, body: bytes, reserve: payloads.Reserve = lambda size: None
    ) -> Event:
        """The whole delivery as one event. Raises Refusal if the body cannot be read."""
        payload = payloads.parse(body, headers.get("content-type", ""), reserve)
        name = _clean(headers.get(self.sender.event_header, "")) if self.sender.event_header else ""
        variables = {"payload": payload, "delivery": payload, "event": name or _type_of(payload)}
        if self._reads_headers:
            shown = ((name.lower(), _clean(value)) for name, value in headers.items())
            variables["headers"] = {name: text for name, text in shown if name not in self._hidden}
        own_id = _clean(self.sender.delivery_id(headers))
        return Event(
            variables=variables, delivery_id=own_id, body_hash=sha256(body).hexdigest()[:32]
        )

    def split(self, whole: Event) -> list[Event]:
        """A delivery's events, up to `MAX_EVENTS` + 1. Raises Refusal if their array is missing."""
        variables = whole.variables
        found, name = variables["payload"], variables["event"]
        if self._events and name not in _PINGS:
            found = self._events(variables)
            if not isinstance(found, list):
                raise self._events.misfit("The events are not an array")
        elif not isinstance(found, list):
            return [whole]
        return [
            whole._replace(
                variables=variables | {"payload": each, "event": _type_of(each) or name},
                place=f"#{index}",
            )
            for index, each in enumerate(cast(list[Any], found)[: MAX_EVENTS + 1])
        ]

    def request(self, event: Event) -> Request | None:
        """The event's request, or None to ignore it. Raises Refusal if it cannot be rendered."""
        variables = event.variables
        if variables["event"] in _PINGS or (self._filter and not self._filter(variables)):
            return None
        body = self._body(variables)
        source: dict[str, object] = {"webhook": self.name}
        if variables["event"]:
            source["event"] = _short(variables["event"])
        if self._entity:
            source["entity"] = _short(_name(self._entity, variables))
        if self._version:
            source["version"] = payloads.number_of(_name(self._version, variables))
            if source["version"] is None:
                raise self._version.misfit("The version is neither a number nor a time")

        own_id, hashed = self._own_id(event), event.body_hash + event.place
        request_id = source["delivery"] = _short(own_id or hashed)
        if not (own_id and self._trusts_id):
            # Whoever replays a body can give it any id, so only what is signed may identify it.
            # Unsigned headers count only as far as the operator has made the request hang on them.
            if self._depends_on_headers:
                hashed = digest(hashed, source.get("entity"), content=body)[:32]
            source["digest"] = hashed
            request_id = _short(f"{own_id}@{hashed}") if own_id else hashed
        options = wire.write_options(self._options | {"source": source})
        return Request(id=request_id, options=options, body=body)

    def _own_id(self, event: Event) -> str:
        """An id that all the events of an array have in common gets each one's place."""
        if self._id:
            place = "" if "payload" in self._id.reads else event.place
            return _name(self._id, event.variables) + place
        if field := self.sender.id_field:
            return str(obj(event.variables["payload"]).get(field) or "")
        return event.delivery_id and event.delivery_id + event.place


def _type_of(payload: object) -> str:
    name = obj(payload).get("type") or obj(payload).get("event_type")
    return name if isinstance(name, str) else ""


def _name(template: Template, variables: Variables) -> str:
    if name := template(variables).strip():
        return name
    raise template.misfit("The payload gives empty text")


def _short(name: str) -> str:
    """Fit a name into an event, keeping distinct names distinct."""
    name = _clean(name)
    return name if len(name) <= MAX_NAME_CHARS else f"{name[:128]}...{digest(name)}"


def _clean(text: str) -> str:
    """A header may hold bytes that are not UTF-8, and a payload half an emoji."""
    return text.encode(errors="backslashreplace").decode()
