"""Explaining requests. No rule is repeated here: each question is put to the workers' planner."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import msgspec

from ...schemas.bodies import fingerprint
from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects import DIALECTS
from ...schemas.dialects.values import obj, text_of
from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.planning import embeddings
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.settings.routes import Route
from ..running.config import choose_tenant
from .differences import Change, changes
from .samples import Sample

# These tell one event, or one line of a batch file, from another, and never reach the planner.
_OWN_FIELDS = ("id", "caller", "deadline", "traceparent", "custom_id")
_MAX_CHANGES = 30
_STAND_INS = {
    name: Route(kind=dialect.kinds[0].name, base_url="https://provider.invalid")
    for name, dialect in DIALECTS.items()
}


class Explanation(msgspec.Struct):
    name: str
    fingerprint: str
    tenant: str
    route: str
    url: str
    model: str
    inputs: int
    shared: bool
    cache_ttl_s: float
    unshared: str | None
    workloads: list[str]  # Those that would share it, if it is not shared now.


class Difference(msgspec.Struct):
    path: str
    first: str
    other: str
    counts: bool


class Comparison(msgspec.Struct):
    first: str
    other: str
    same_fingerprint: bool
    share_a_call: bool
    shared_inputs: int
    differences: list[Difference]
    complete: bool


class Report(msgspec.Struct):
    requests: list[Explanation]
    comparisons: list[Comparison]
    stand_in_route: bool


class _Planned(NamedTuple):
    name: str
    event: Json
    plan: Plan


class Explainer:
    """Plans requests as the workers would. `tenant` and `url` fill in what a request omits."""

    def __init__(self, settings: Settings, tenant: str | None, url: str | None) -> None:
        self._settings, self._tenant, self._url = settings, tenant, url
        routed = settings.model_copy(update={"routes": settings.routes or _STAND_INS})
        self._planner = Planner(routed.policy())

    def report(self, samples: list[Sample]) -> Report:
        """Explain each sample, and compare the others with the first. Raises SetupError."""
        first, *others = requests = [self._read(sample) for sample in samples]
        return Report(
            requests=[self._explain(each) for each in requests],
            comparisons=[self._compare(first, other) for other in others],
            stand_in_route=not self._settings.routes,
        )

    def _read(self, sample: Sample) -> _Planned:
        try:
            given = fingerprint.parse(sample.raw)
            event = given if "body" in given else {"body": given}
            event = {name: value for name, value in event.items() if name not in _OWN_FIELDS}
            event["url"] = event.get("url") or self._url or _url_of(obj(event["body"]))
            event["tenant"] = event.get("tenant") or choose_tenant(self._settings, self._tenant)
            return _Planned(sample.name, event, self._plan(event))
        except Refusal as refusal:
            raise SetupError(f"{sample.name}: {refusal}") from None

    def _plan(self, event: Json) -> Plan:
        options = {name: value for name, value in event.items() if name != "body"}
        return self._planner.plan(wire.encode(options), wire.encode(event["body"]))

    def _explain(self, request: _Planned) -> Explanation:
        plan = request.plan
        workloads = [
            name
            for name in self._planner.policy.workloads
            if plan.unshared and not self._plan(request.event | {"workload": name}).unshared
        ]
        return Explanation(
            name=request.name,
            fingerprint=plan.fingerprint,
            tenant=plan.resolved.tenant,
            route=plan.lane.route,
            url=plan.resolved.options.url,
            model=plan.lane.model,
            inputs=plan.inputs,
            shared=not plan.unshared,
            cache_ttl_s=plan.ttl_s,
            unshared=plan.unshared or None,
            workloads=workloads,
        )

    def _compare(self, first: _Planned, other: _Planned) -> Comparison:
        same = first.plan.fingerprint == other.plan.fingerprint
        shareable = not first.plan.unshared and not other.plan.unshared
        found = list(islice(changes(first.event, other.event), _MAX_CHANGES + 1))
        differences: list[Difference] = []
        for change in found[:_MAX_CHANGES]:
            old, new = change.sides()
            counts = not same and self._counts(first, change)
            differences.append(Difference(path=change.path, first=old, other=new, counts=counts))
        common = self._inputs(first.plan) & self._inputs(other.plan) if shareable else set[str]()
        return Comparison(
            first=first.name,
            other=other.name,
            same_fingerprint=same,
            share_a_call=same and shareable,
            shared_inputs=len(common),
            differences=differences,
            complete=len(found) <= _MAX_CHANGES,
        )

    def _counts(self, request: _Planned, change: Change) -> bool:
        """Whether this change alone gives the request another fingerprint."""
        with suppress(Refusal):
            changed = self._plan(change.applied_to(request.event))
            return changed.fingerprint != request.plan.fingerprint
        return True

    def _inputs(self, plan: Plan) -> set[str]:
        bodies = embeddings.split(plan) if plan.inputs else []
        return {self._planner.plan(plan.resolved.raw, body).fingerprint for body in bodies}


def _url_of(body: Json) -> str:
    """Only where the body leaves no doubt."""
    if "messages" in body:
        return "/v1/chat/completions"
    if "input" in body and "embed" in text_of(body.get("model")):
        return "/v1/embeddings"
    raise Refusal(
        "invalid_request",
        "The body does not show which API it is for. Add --url, such as /v1/embeddings, "
        "/v1/responses or /v1beta/models/MODEL:generateContent.",
    )
