"""One configured webhook: from a verified delivery to the requests for its events."""

from __future__ import annotations

from hashlib import sha256
from typing import NamedTuple

from ...schemas.bodies.fingerprint import digest
from ...schemas.dialects.values import obj
from ...schemas.events import wire
from ...schemas.settings.environment import SetupError
from ...schemas.settings.sources import Webhook
from ...schemas.sources import payloads
from ...schemas.sources.rendering import Renderer, clean, name_from, short
from ...schemas.sources.templates import Body, Template, Variables
from .senders import Headers, sender_for

_PINGS = ("ping", "v2.core.event_destination.ping", "app_rate_limited")
_CREDENTIALS = ("authorization", "proxy-authorization", "cookie")


class Event(NamedTuple):
    variables: Variables
    delivery_id: str  # The sender's, or nothing.
    body_hash: str
    place: str = ""  # In the delivery's array, as `#3`.

    @property
    def name(self) -> str:
        return short((self.delivery_id or self.body_hash) + self.place)


class Request(NamedTuple):
    id: str
    options: bytes
    body: bytes
    # The options and body to send in their place, if a worker is to render it with its burst.
    unrendered: tuple[bytes, bytes] | None = None


class Hook:
    def __init__(self, name: str, hook: Webhook) -> None:
        """Raises SetupError, which names the setting."""
        self.name, self.tenant, setting = name, hook.tenant, f"webhooks.{name}"
        if not (hook.secret_env or hook.secret_file):
            raise SetupError(f"{setting}.secret_env must name a variable")
        if hook.version and not hook.entity:
            raise SetupError(f"{setting}.version needs entity, whose events it orders")
        renderer = self._renderer = Renderer(setting, hook)
        self.sender = sender_for(name, hook)
        self._id = renderer.name_template("delivery_id", hook.delivery_id)

        self._reads_headers = "headers" in renderer.reads or self._from_headers(self._id)
        self._hidden = {*_CREDENTIALS, self.sender.header.lower()}
        signed = not self._from_headers(self._id) if self._id else self.sender.signs_id
        self._trusts_id = signed or self.sender.vouches_for_headers
        self._depends_on_headers = any(map(self._from_headers, (renderer.body, renderer.entity)))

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
        name = clean(headers.get(self.sender.event_header, "")) if self.sender.event_header else ""
        variables = {
            "payload": payload,
            "delivery": payload,
            "event": name or self.sender.event_in(payload),
        }
        if self._reads_headers:
            shown = ((name.lower(), clean(value)) for name, value in headers.items())
            variables["headers"] = {name: text for name, text in shown if name not in self._hidden}
        own_id = clean(self.sender.delivery_id(headers))
        return Event(
            variables=variables, delivery_id=own_id, body_hash=sha256(body).hexdigest()[:32]
        )

    def split(self, whole: Event) -> list[Event]:
        """A delivery's events, up to `MAX_EVENTS` + 1. Raises Refusal if their array is missing."""
        is_ping = whole.variables["event"] in _PINGS
        if is_ping or (parts := self._renderer.split(whole.variables)) is None:
            return [whole]
        return [whole._replace(variables=each, place=f"#{n}") for n, each in enumerate(parts)]

    def request(self, event: Event) -> Request | None:
        """The event's request, or None to ignore it. Raises Refusal if it cannot be rendered."""
        variables, renderer = event.variables, self._renderer
        if variables["event"] in _PINGS or not renderer.wants(variables):
            return None
        body = renderer.render(variables)
        source = {"webhook": self.name} | renderer.describe(variables)

        own_id, hashed = self._own_id(event), event.body_hash + event.place
        request_id = source["delivery"] = short(own_id or hashed)
        if not (own_id and self._trusts_id):
            # Whoever replays a body can give it any id, so only what is signed may identify it.
            # Unsigned headers count only as far as the operator has made the request hang on them.
            if self._depends_on_headers:
                hashed = digest(hashed, source.get("entity"), content=body)[:32]
            source["digest"] = hashed
            request_id = short(f"{own_id}@{hashed}") if own_id else hashed
        options, unrendered = renderer.options | {"source": source}, None
        if renderer.source.burst == "all":
            carried = wire.encode(renderer.carry(variables))
            unrendered = wire.write_options(options | {"kind": "event"}), carried
        return Request(
            id=request_id, options=wire.write_options(options), body=body, unrendered=unrendered
        )

    def _own_id(self, event: Event) -> str:
        """An id that all the events of an array have in common gets each one's place."""
        if self._id:
            place = "" if "payload" in self._id.reads else event.place
            return name_from(self._id, event.variables) + place
        if field := self.sender.id_field:
            return str(obj(event.variables["payload"]).get(field) or "")
        return event.delivery_id and event.delivery_id + event.place
