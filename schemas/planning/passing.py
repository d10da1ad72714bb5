"""Planning a request that passes through: its route, its model, and the ids that it names."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote_plus

import msgspec

from ..bodies import fingerprint, forms
from ..bodies.fingerprint import Json
from ..bodies.forms import Part
from ..bodies.lenient import JSON_TYPE, UNREADABLE
from ..dialects.base import Target
from ..dialects.endpoint import BodyKind
from ..dialects.passing import BATCH, NO_MODEL, UNNAMED, Runs
from ..dialects.state import Reference, referring
from ..dialects.values import invalid
from ..errors import Refusal, body_too_large
from ..events.public import MAX_BODY_BYTES, MAX_NAME_CHARS
from ..settings.policy import Policy
from .inputs import estimate_tokens
from .plan import Lane, Plan, ResolvedOptions
from .references import BATCH_INPUT, SharedAccounts

NO_BODY = b"null"
_MAX_ESTIMATE = 1000  # Most of such a body is sound or pictures.
# Servers disagree on what `;` and `#` mean in a query.
_QUERY = re.compile(r"[!$-:<-~]*")
_PARAMETER = re.compile(r"[a-z][\w.\[\]-]*", re.ASCII | re.IGNORECASE)
# These would choose another account, or another method than the one that was allowed.
_OVERRIDES = {"key", "apikey", "accesstoken", "oauthtoken", "method", "httpmethod"}
_STREAM_FIELDS = {"stream": (True, "true"), "stream_format": ("sse",), "alt": ("sse",)}
_SINGLE_FIELDS = ("model", "purpose")
_BATCH_FILE_FIELDS = ("input_file_id", "fileName", "file_name")
TAKES_JSON = "This path takes JSON, so leave content_type out"


class _Packed(msgspec.Struct, forbid_unknown_fields=True):
    """A body that is not JSON, as an event carries it."""

    base64: bytes


_read_packed = msgspec.json.Decoder(_Packed).decode


def pack(content: bytes) -> bytes:
    return msgspec.json.encode(_Packed(content))


def _unpack(body: bytes) -> bytes:
    try:
        return _read_packed(body).base64
    except UNREADABLE:
        raise invalid('With content_type, the body must be {"base64": "..."}') from None


class _Body(NamedTuple):
    objects: list[Json]  # The JSON, or an object for each part of a form.
    parts: list[Part]
    hashed: bytes


class PassingPlanner:
    def __init__(
        self, policy: Policy, accounts: SharedAccounts, lane: Callable[[str, str, str, int], Lane]
    ) -> None:
        """`lane` is the planner's."""
        self._policy, self._accounts, self._lane = policy, accounts, lane

    def plan(self, resolved: ResolvedOptions, target: Target, raw: bytes) -> tuple[Plan, bytes]:
        """A plan that lacks only its fingerprint, and the bytes to take that from."""
        endpoint, method = target.passed, resolved.options.method
        query, body = query_fields(target.query), _read_body(resolved, target, raw)
        fields = {name: value for each in body.objects for name, value in each.items()}
        inner = endpoint.requests_in(fields, body.parts) if endpoint.requests_in else []
        if endpoint.runs is Runs.MODEL:
            asked = target.model or _model_in(fields, target)
            lane = self._model_lane(resolved, target, asked)
        else:
            asked, models = "", [_model_in(each, target) for each in inner]
            lane = self._batch_lane(resolved, target, [target.model] if target.model else models)

        plan = Plan(resolved=resolved, body=raw, target=target, lane=lane, stateful=True)
        plan.asked_model, plan.unshared = asked, "passes-through"
        if target.model and asked:
            path = target.path.replace(f"/models/{asked}:", f"/models/{lane.model}:")
            plan.target = target._replace(path=path)
        plan.changes_state = method != "GET"
        plan.stream = any(
            each.get(name) in values
            for each in (fields, *query)
            for name, values in _STREAM_FIELDS.items()
        )
        if endpoint.runs is Runs.MODEL:
            plan.tokens = min(estimate_tokens(raw), _MAX_ESTIMATE)
        if lane.route in self._accounts.tracked:
            plan.makes_ids = True
            plan.is_batch_input = bool(inner and body.parts)
            references = list(_references(target, query, [*body.objects, *inner]))
            is_unread = endpoint.body_kind is BodyKind.BYTES and body.hashed and not body.objects
            if is_unread and len(references) == len(target.ids):
                # Only the chunks of an upload that has begun are known to hold nothing but a file.
                references.append(Reference(field="An upload in one piece"))
            self._accounts.note(plan, references)
        return plan, f"{method} {target.query} ".encode() + body.hashed

    def _model_lane(self, resolved: ResolvedOptions, target: Target, asked: str) -> Lane:
        tenant = resolved.tenant
        if asked != UNNAMED:
            return self._lane(tenant, target.dialect.name, asked, resolved.priority)
        if "*" not in self._policy.tenants[tenant].models:
            raise Refusal("forbidden", "This tenant may use only some models, so it must name one")
        return self._usual_lane(resolved, target)._replace(model=UNNAMED)

    def _batch_lane(self, resolved: ResolvedOptions, target: Target, models: list[str]) -> Lane:
        """For a call that runs no model now. Those that it will run later must be allowed."""
        lanes = {
            asked: self._model_lane(resolved, target, asked) for asked in dict.fromkeys(models)
        }
        for asked, lane in lanes.items():
            if asked != lane.model:
                raise invalid(f"A batch goes on as it is, so it cannot use the alias {asked!r}")
        lane = next(iter(lanes.values()), None) or self._usual_lane(resolved, target)
        return lane._replace(model=BATCH if target.passed.runs is Runs.BATCH else NO_MODEL)

    def _usual_lane(self, resolved: ResolvedOptions, target: Target) -> Lane:
        """On the tenant's first route that serves every model, or else on its first."""
        rules, dialect = self._policy.tenants[resolved.tenant], target.dialect.name
        routes = self._policy.routes
        names = [name for name in routes if routes[name].dialect == dialect and rules.may_use(name)]
        if not names:
            raise Refusal("not_found", f"This tenant has no {dialect} route")
        name = next((name for name in names if "*" in routes[name].models), names[0])
        return Lane(route=name, model=NO_MODEL, tenant=resolved.tenant, priority=resolved.priority)


def query_fields(query: str) -> list[Json]:
    """An object for each parameter. Raises Refusal for a query that is not safe to pass on."""
    if not _QUERY.fullmatch(query):
        raise invalid("The query holds a character that must be escaped")
    pairs = parse_qsl(query, keep_blank_values=True)
    for name, _ in pairs:
        if not _PARAMETER.fullmatch(name) or re.sub("[_-]", "", name.lower()) in _OVERRIDES:
            raise invalid(f"The query parameter {name[:80]!r} is not passed on")
    return forms.nested(pairs)


def _read_body(resolved: ResolvedOptions, target: Target, raw: bytes) -> _Body:
    content_type, kind = resolved.options.content_type, target.endpoint.body_kind
    if raw == NO_BODY:
        return _Body(objects=[], parts=[], hashed=b"")
    if resolved.options.method in ("GET", "DELETE"):
        raise invalid(f"A {resolved.options.method} takes no body")
    content = raw if content_type is None else _unpack(raw)
    if len(content) > MAX_BODY_BYTES:
        raise body_too_large(MAX_BODY_BYTES)
    if content_type is None:
        hashed = fingerprint.canonical(fingerprint.parse(raw))
        return _Body(objects=[fingerprint.parse(raw)], parts=[], hashed=hashed)
    if kind is BodyKind.BYTES:
        return _Body(objects=[], parts=[], hashed=sha256(content).digest())
    if kind is not BodyKind.FORM:
        raise invalid(TAKES_JSON)
    parts = forms.read_form(content_type, content)
    objects = forms.form_fields(parts)
    for name in _SINGLE_FIELDS:
        if sum(name in each for each in objects) > 1:
            raise invalid(f"The form has more than one {name}")
    # An SDK that sends a form again draws a new boundary, so only the parts count.
    hashed = b"".join(sha256(each).digest() for part in parts for each in (part.head, part.content))
    return _Body(objects=objects, parts=parts, hashed=hashed)


def _model_in(fields: Json, target: Target) -> str:
    model = fields.get("model") or fields.get("agent") or UNNAMED
    if not isinstance(model, str) or len(model) > MAX_NAME_CHARS:
        raise invalid(f"The model must be a name of up to {MAX_NAME_CHARS} characters")
    return model.removeprefix(target.dialect.model_name_prefix)


def _references(target: Target, query: list[Json], objects: list[Json]) -> Iterator[Reference]:
    endpoint = target.passed
    for each in target.ids:
        yield Reference(field="The path", id=each)
    if paging := endpoint.lists:
        for parameter in query:
            for cursor in filter(None, (paging.after, paging.before)):
                yield from referring(cursor, parameter.get(cursor))
    for each in (*query, *objects):
        for reference in target.dialect.references(each):
            yield reference
            if endpoint.runs is Runs.BATCH and reference.field in _BATCH_FILE_FIELDS:
                # The requests in the file may name ids too, and only some uploads can be read.
                field = f"{reference.field}, as a batch file whose requests can be checked,"
                yield Reference(field=field, id=BATCH_INPUT + reference.id)


def outgoing(plan: Plan) -> tuple[bytes | None, str]:
    """The body that the provider gets, if there is one, and its content type."""
    content_type = plan.resolved.options.content_type
    if plan.body == NO_BODY:
        return None, content_type or JSON_TYPE
    content = plan.body if content_type is None else _unpack(plan.body)
    if plan.asked_model not in ("", plan.lane.model) and not plan.target.model:  # An alias.
        model = plan.lane.model
        if content_type is None and fingerprint.parse(content).get("model") != plan.asked_model:
            model = plan.target.dialect.model_name_prefix + model
        content = with_model(content, content_type, model)
    elif content_type is None:
        content = fingerprint.outgoing(content, None)
    return content, content_type or JSON_TYPE


def with_model(content: bytes, content_type: str | None, model: str) -> bytes:
    """JSON, or a form if it has a content type, naming this model. Raises Refusal."""
    if content_type is None:
        fingerprint.canonical(fingerprint.parse(content))  # Refuses what cannot be rewritten.
        return fingerprint.outgoing(content, model)
    return forms.with_field(content_type, forms.read_form(content_type, content), "model", model)


def with_query(address: str, query: str) -> str:
    """The address may have a query of its own, as Azure's do."""
    return f"{address}{'&' if '?' in address else '?'}{query}" if query else address


def without_parameters(query: str, names: Container[str]) -> str:
    """The query without those parameters. The others keep their order and their spelling."""
    pairs = query.split("&")
    return "&".join(each for each in pairs if unquote_plus(each.partition("=")[0]) not in names)
