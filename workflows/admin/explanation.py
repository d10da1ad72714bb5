"""Explaining requests. No rule is repeated here: each question is put to the workers' planner."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import msgspec

from ...schemas.bodies import fingerprint
from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.base import obj, text_of
from ...schemas.errors import Refusal
from ...schemas.events import wire
from ...schemas.planning import embeddings
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ...schemas.planning.sharing import REASONS
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Route, Settings
from ..running.config import choose_tenant
from ..text import printable
from .differences import Change, changes
from .samples import Sample

# These tell one event, or one line of a batch file, from another, and never reach the planner.
_OWN_FIELDS = ("id", "caller", "deadline", "traceparent", "custom_id", "method")
_MAX_CHANGES = 30
_STAND_INS = {
    kind: Route(kind=kind, base_url="https://provider.invalid") for kind in ("openai", "gemini")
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


class _Read(NamedTuple):
    name: str
    event: Json
    plan: Plan


class Explainer:
    def __init__(self, settings: Settings, tenant: str | None, url: str | None) -> None:
        self._settings, self._tenant, self._url = settings, tenant, url
        routed = settings.model_copy(update={"routes": settings.routes or _STAND_INS})
        self._planner = Planner(routed.policy())

    def report(self, samples: list[Sample]) -> Report:
        first, *others = requests = [self._read(sample) for sample in samples]
        return Report(
            [self._explain(each) for each in requests],
            [self._compare(first, other) for other in others],
            stand_in_route=not self._settings.routes,
        )

    def _read(self, sample: Sample) -> _Read:
        try:
            given = fingerprint.parse(sample.raw)
            event = given if "body" in given else {"body": given}
            event = {name: value for name, value in event.items() if name not in _OWN_FIELDS}
            event["url"] = event.get("url") or self._url or _url_of(obj(event["body"]))
            event["tenant"] = event.get("tenant") or choose_tenant(self._settings, self._tenant)
            return _Read(sample.name, event, self._plan(event))
        except Refusal as refusal:
            raise SetupError(f"{sample.name}: {refusal}") from None

    def _plan(self, event: Json) -> Plan:
        options = {name: value for name, value in event.items() if name != "body"}
        return self._planner.plan(wire.encode(options), wire.encode(event["body"]))

    def _explain(self, request: _Read) -> Explanation:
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

    def _compare(self, first: _Read, other: _Read) -> Comparison:
        same = first.plan.fingerprint == other.plan.fingerprint
        shareable = not first.plan.unshared and not other.plan.unshared
        found = list(islice(changes(first.event, other.event), _MAX_CHANGES + 1))
        differences = [
            Difference(change.path, *change.sides(), not same and self._counts(first, change))
            for change in found[:_MAX_CHANGES]
        ]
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

    def _counts(self, request: _Read, change: Change) -> bool:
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


def render(report: Report) -> str:
    blocks = [*map(_render_request, report.requests), *map(_render_comparison, report.comparisons)]
    if report.stand_in_route:
        blocks.append(["No route is set, so these fingerprints are for a stand-in route."])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def _render_request(request: Explanation) -> list[str]:
    if request.unshared:
        verdict = f"no. {REASONS[request.unshared]}"
    else:
        verdict = "yes, input by input" if request.inputs > 1 else "yes"
        ttl_s = request.cache_ttl_s
        verdict += f", and cached for {ttl_s:,.0f} s" if ttl_s else ", but only while in flight"
    lines = [
        request.name,
        f"  Fingerprint  {request.fingerprint}",
        f"  Request      {request.url} for {request.model}",
        f"  Goes to      route {request.route}, as tenant {request.tenant}",
        f"  Shared       {verdict}",
    ]
    if request.workloads:
        lines.append(f"  Shared with  --workload {' or '.join(request.workloads)}")
    return lines


def _render_comparison(pair: Comparison) -> list[str]:
    if pair.share_a_call:
        verdict = "share one call"
    elif pair.same_fingerprint:
        verdict = "are equivalent, but each gets its own call unless both may be shared"
    elif pair.shared_inputs:
        verdict = f"differ, but share {pair.shared_inputs:,} of their inputs"
    else:
        verdict = "are different requests"
    lines = [f"{pair.first} and {pair.other} {verdict}."]
    for each in sorted(pair.differences, key=lambda each: not each.counts):
        weight = "Counts " if each.counts else "Ignored"
        lines.append(f"  {weight}  {each.path}: {each.first} -> {each.other}")
    return lines if pair.complete else [*lines, "  There are more differences."]
