"""From a request's options and body to its plan: route, fingerprint and sharing.

Duplicates usually have the same bytes, so each distinct request is worked out only once.
"""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from pydantic import ValidationError

from ..bodies import fingerprint
from ..bodies.fingerprint import Json, canonical, digest
from ..dialects import DIALECTS, resolve
from ..dialects.base import Dialect, Target
from ..dialects.embedding import Input
from ..dialects.endpoint import SharedAs
from ..dialects.generation import Traits
from ..errors import Refusal, body_too_large, describe
from ..events.public import (
    MAX_BODY_BYTES,
    MAX_COLUMN_INPUTS,
    MAX_INPUTS,
    MAX_NAME_CHARS,
    Column,
    Options,
)
from ..events.skimming import MAX_OPTIONS_BYTES, too_many_options
from ..events.topics import partition_of
from ..settings.policy import DEFAULT_EMBEDDING_TTL_S, Policy, Sharing, Workload
from .inputs import batch_key, estimate_tokens, frame, inputs_of, read_input
from .passing import TAKES_JSON, PassingPlanner
from .plan import PACKED, Lane, Ownership, Plan, ResolvedOptions, Work
from .references import SharedAccounts
from .sharing import decide, share_of

# Answers that are reused for longer than this are kept on disk as well as in memory.
SHORT_TTL_S = 300
_MEMO_BYTES = 16 * 2**20
_PLAN_BYTES = 700
_RESOLVED_MEMO_BYTES = 2 * 2**20
# The field that marks what is left of a Kafka record that was too large to inflate.
CUT_SHORT = "carpool_cut_short"


class _Content(NamedTuple):
    """What a body comes to, once its endpoint has read it."""

    hashed: bytes  # Equal for equivalent bodies.
    traits: Traits
    sharing: Sharing  # The rules that apply to it.


def matches(model: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(model, pattern) for pattern in patterns)


class Planner:
    """Plans requests under one policy. Callers and workers that have it get the same plans."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._plans: dict[tuple[bytes, bytes], Plan] = {}
        self._plans_bytes = self._resolved_bytes = 0
        self.resolve_options = lru_cache(maxsize=1024)(self._resolve_options)
        self.lane = lru_cache(maxsize=1024)(self._lane)
        self._rules = lru_cache(maxsize=1024)(self._rules_for)
        self._read_content: dict[SharedAs, Callable[[Plan, Json], _Content]] = {
            SharedAs.WHOLE: self._read_whole,
            SharedAs.SPLIT: self._read_inputs,
        }
        self._accounts = SharedAccounts(policy)
        self._passing = PassingPlanner(policy, self._accounts, self.lane)

    def plan(self, options: bytes, body: bytes) -> Plan:
        """The plan for a request, or raises Refusal. Duplicates share it, so never change it."""
        plan = self._plans.get((options, body))
        if plan is None:
            plan = self._plan(self.resolve_options(options), body)
            size = len(options) + len(body) + len(plan.input_json) + _PLAN_BYTES
            if size < _MEMO_BYTES // 8 and not (plan.resolved.options.source or plan.column):
                self._plans_bytes += size
                if self._plans_bytes > _MEMO_BYTES:
                    self._plans, self._plans_bytes = {}, size
                self._plans[options, body] = plan
        return plan

    def _resolve_options(self, raw: bytes) -> ResolvedOptions:
        if len(raw) > MAX_OPTIONS_BYTES:
            raise too_many_options()
        self._resolved_bytes += len(raw)
        if self._resolved_bytes > _RESOLVED_MEMO_BYTES:
            self.resolve_options.cache_clear()
            self._resolved_bytes = len(raw)
        try:
            options = Options.model_validate_json(raw)
        except ValidationError as error:
            if CUT_SHORT.encode() in raw:
                why = f"The event is over {MAX_BODY_BYTES >> 20} MiB once it is decompressed"
                raise Refusal("too_large", why) from None
            raise Refusal("invalid_request", describe(error)) from None
        policy = self.policy
        name = options.tenant or "default"
        tenant = policy.tenants.get(name)
        if tenant is None:
            why = f"Unknown tenant {name!r}" if options.tenant else "tenant: Field required"
            raise Refusal("invalid_request", why)
        sharing, workload = self._rules(name, options.workload or tenant.workload)
        timeout_s = options.timeout_s
        if timeout_s is None:
            timeout_s = policy.job_timeout_s if options.job or options.source else policy.timeout_s
        self.check_timeout(timeout_s)
        priority = min(options.priority, tenant.max_priority)
        ticket = _ticket(name, options)
        return ResolvedOptions(
            raw=raw,
            options=options,
            tenant=name,
            sharing=sharing,
            workload=workload,
            priority=priority,
            timeout_s=timeout_s,
            ticket=ticket,
            economy=(options.tier or workload.tier or tenant.tier) == "economy",
        )

    def check_timeout(self, timeout_s: float) -> None:
        """Raises Refusal if the request could outlive its record in Kafka."""
        limit = self.policy.retention_s
        if timeout_s > limit:
            why = f"The deadline is beyond the topics' retention of {limit:.0f} s"
            raise Refusal("invalid_request", why)

    def _rules_for(self, tenant: str, name: str | None) -> tuple[Sharing, Workload]:
        workloads = self.policy.workloads
        if name is not None and name not in workloads:
            why = f"Unknown workload {name!r}. There are: {', '.join(workloads)}"
            raise Refusal("invalid_request", why)
        workload = workloads[name] if name else Workload()
        return workload.over(self.policy.tenants[tenant].over(self.policy.sharing)), workload

    def _lane(self, tenant: str, dialect: str, asked: str, priority: int) -> Lane:
        """The first route that serves the model to this tenant. Raises Refusal if none does."""
        model = self.policy.aliases.get(asked, asked)
        rules = self.policy.tenants[tenant]
        if not matches(model, rules.models) and not matches(asked, rules.models):
            raise Refusal("forbidden", f"This tenant may not use the model {asked!r}")
        for name, route in self.policy.routes.items():
            if route.dialect == dialect and rules.may_use(name) and matches(model, route.models):
                return Lane(route=name, model=model, tenant=tenant, priority=priority)
        raise Refusal("model_not_found", f"No {dialect} route serves the model {asked!r}")

    def dialect_for(self, tenant: str, model: str) -> Dialect:
        """For callers that name only a model: the dialect of a route that serves it."""
        served: list[Dialect] = []
        refusals: list[Refusal] = []
        for dialect in DIALECTS.values():
            try:
                self.lane(tenant, dialect.name, model, 0)
                served.append(dialect)
            except Refusal as refusal:
                refusals.append(refusal)
        if not served:
            raise refusals[0]
        # Two routes may both take any model. Then the model's name decides.
        pinned = self.policy.aliases.get(model, model)
        return next((each for each in served if pinned.startswith(each.model_prefixes)), served[0])

    def _plan(self, resolved: ResolvedOptions, raw: bytes) -> Plan:
        options = resolved.options
        target = resolve(options.url, options.method, options.dialect)
        if target.endpoint.shared_as is SharedAs.NEVER:
            plan, hashed = self._passing.plan(resolved, target, raw)
        else:
            plan, hashed = self._plan_shared(resolved, target, raw)
        lane, headers = plan.lane, plan.headers
        route = self.policy.routes[lane.route]
        if headers and (unlisted := headers.keys() - route.passed_headers):
            raise Refusal("invalid_request", f"headers: {min(unlisted)} is not in forward_headers")
        plan.ownership = _ownership(plan)
        plan.kept |= plan.ttl_s > SHORT_TTL_S or plan.changes_state or bool(resolved.ticket)
        plan.scope = (
            resolved.tenant,
            lane.route,
            route.identity,
            plan.target.path,
            lane.model,
            options.schema_version,
            options.retrieval_snapshot,
            options.files,
            headers,
        )
        plan.fingerprint = digest(*plan.scope, content=hashed)
        plan.partition = partition_of(plan.fingerprint, self.policy.partitions)
        plan.kept |= bool(plan.trust_s and plan.ttl_s)  # Reusable vectors are found only on disk.
        if options.column:
            self._make_column(plan, options.column)
        return plan

    def _plan_shared(
        self, resolved: ResolvedOptions, target: Target, raw: bytes
    ) -> tuple[Plan, bytes]:
        """A plan that lacks only its fingerprint, and the bytes to take that from."""
        if len(raw) > MAX_BODY_BYTES:
            raise body_too_large(MAX_BODY_BYTES)
        if resolved.options.content_type is not None:
            raise Refusal("invalid_request", TAKES_JSON)
        body, endpoint = fingerprint.parse(raw), target.endpoint
        if endpoint.default_model and "model" not in body:
            target = target._replace(model=endpoint.default_model)  # The body goes on without it.
        model = target.model or body.get("model")
        if not isinstance(model, str) or not 0 < len(model) <= MAX_NAME_CHARS:
            raise Refusal("invalid_request", "The body needs a model")
        lane = self.lane(resolved.tenant, target.dialect.name, model, resolved.priority)
        plan = Plan(resolved=resolved, body=raw, target=target, lane=lane, asked_model=model)
        if endpoint.may_refer and lane.route in self._accounts.tracked:
            self._accounts.note(plan, target.dialect.references(body))
            plan.makes_ids = endpoint.may_make_ids(body)

        content = self._read_content[endpoint.shared_as](plan, body)
        plan.ttl_s, plan.unshared = decide(
            content.traits, resolved.options, content.sharing, resolved.workload
        )
        return plan, content.hashed

    def _make_column(self, plan: Plan, column: Column) -> None:
        inputs = inputs_of(plan) if plan.shares_inputs and plan.resolved.options.packed else None
        if inputs is None or plan.inputs > MAX_COLUMN_INPUTS:
            raise Refusal("invalid_request", "column: These inputs cannot travel together")
        if len(column.places) != (plan.inputs if column.of else 0):
            raise Refusal("invalid_request", "column: Each input needs a place")
        plan.ownership, plan.work, plan.column = Ownership.OWN, Work.COLUMN, inputs
        plan.partition = partition_of(inputs.fingerprints[0], self.policy.partitions)
        plan.batch_key = b""

    def _read_whole(self, plan: Plan, body: Json) -> _Content:
        """Fill in the plan of a request that is shared whole. This consumes the body."""
        model = plan.lane.model
        is_aliased = model != (plan.target.model or body["model"])
        traits = plan.target.generation.traits(body | {"model": model} if is_aliased else body)
        plan.changes_state = bool(traits.changes_state)
        plan.has_contract = traits.has_schema or "tools" in body or "functions" in body
        hashed = self._canonical_whole(plan, body)
        if traits.unknown_fields:  # Those that the route ignores have left the body by now.
            traits.unknown_fields = [name for name in traits.unknown_fields if name in body]
        if plan.target.endpoint.uses_tokens:
            plan.tokens = estimate_tokens(hashed) + traits.max_output_tokens
        return _Content(hashed=hashed, traits=traits, sharing=plan.resolved.sharing)

    def _read_inputs(self, plan: Plan, body: Json) -> _Content:
        """Fill in the plan of an embeddings request. This consumes the body."""
        hashed = self._canonical_embedding(plan, body)
        if plan.resolved.ticket:  # A ticket keeps its answer as it was rendered.
            hashed += plan.shape.encode()
        sharing = plan.resolved.sharing
        ttl_s = self.policy.routes[plan.lane.route].embedding_ttl_s
        plan.kept = bool(ttl_s)
        if plan.inputs:  # Only a vector can be compared with a new one, to see a model change.
            plan.trust_s = sharing.cache_ttl_s or SHORT_TTL_S
            if ttl_s is None and sharing.cache_ttl_s:
                ttl_s = max(sharing.cache_ttl_s, DEFAULT_EMBEDDING_TTL_S)
        if ttl_s is not None:
            sharing = sharing.model_copy(update={"cache_ttl_s": ttl_s})
        return _Content(hashed=hashed, traits=Traits(), sharing=sharing)

    def _canonical_whole(self, plan: Plan, body: Json) -> bytes:
        plan.stream = plan.target.stream or body.get("stream") is True
        if body.get("stream") is False:
            del body["stream"]
        if plan.target.model is None:
            del body["model"]  # It is hashed beside the body, with its alias pinned.
        if plan.resolved.sharing.whitespace == "exact":
            # Unmarked, it would equal a trimmed prompt whose provider saw the whitespace.
            return b"exact" + canonical(self._without_ignored(plan, body))
        plan.target.generation.trim_prompts(body)
        return canonical(self._without_ignored(plan, body))

    def _canonical_embedding(self, plan: Plan, body: Json) -> bytes:
        """Split the request if that is known to change no vector. Otherwise it goes whole."""
        endpoint, resolved = plan.target.embedding, plan.resolved
        unknown = endpoint.unknown_options(body)
        if unknown:
            unknown = endpoint.unknown_options(self._without_ignored(plan, dict(body)))
        is_known = not unknown or unknown.issubset(
            self.policy.routes[plan.lane.route].per_input_options
        )
        inputs = endpoint.inputs(body) if is_known else []
        alone = share_of(resolved.options, resolved.workload) == "never"
        if resolved.options.packed and not inputs:
            why = "This request was split, but must go whole. Upgrade its gateway or client"
            raise Refusal("invalid_request", why)
        if not inputs or (alone and not (resolved.options.packed and len(inputs) == 1)):
            return self._canonical_unsplit(plan, body)
        hashed = self._canonical_inputs(plan, body, inputs, named=bool(unknown))
        if alone:  # A row of a file: it gets a packed vector, but from a call of its own.
            plan.work, plan.batch_key = Work.WHOLE, b""
        return hashed

    def _canonical_unsplit(self, plan: Plan, body: Json) -> bytes:
        target = plan.target
        plan.target = target._replace(path=target.own_path or target.path)
        if target.model is None:
            del body["model"]  # It is hashed beside the body, with its alias pinned.
        hashed = canonical(self._without_ignored(plan, body))
        plan.tokens = max(1, estimate_tokens(hashed))
        return b"whole" + hashed  # Unmarked, it could equal one input of a split request.

    def _canonical_inputs(
        self, plan: Plan, body: Json, inputs: list[Input], *, named: bool
    ) -> bytes:
        endpoint = plan.target.embedding
        if len(inputs) > MAX_INPUTS:
            raise Refusal("invalid_request", f"A request takes 1 to {MAX_INPUTS:,} inputs")
        plan.inputs = len(inputs)
        plan.work = Work.SPLIT if len(inputs) > 1 else Work.ONE_INPUT
        packed = plan.resolved.options.packed
        plan.shape = PACKED + packed if packed else endpoint.shape(body)
        key = batch_key(plan, inputs[0])
        options = self._without_ignored(plan, dict(inputs[0].options))
        plan.input_frame = frame(options, named=named)
        if len(inputs) == 1:
            plan.batch_key = key
            plan.input_json, plan.tokens, hashed = read_input(plan, inputs[0])
            return hashed
        # Each input may become a request of its own, with a copy of all but the other inputs.
        if len(inputs) * (len(plan.resolved.raw) + len(key)) > MAX_BODY_BYTES:
            why = "The fields beside the inputs are too large for this many inputs"
            raise Refusal("too_large", why)
        content = canonical(self._without_ignored(plan, body))  # Refuses deep nesting.
        return b"named" + content if named else content

    def _without_ignored(self, plan: Plan, body: Json) -> Json:
        """Drop, in place, the fields that the route ignores or that hold its defaults."""
        route = self.policy.routes[plan.lane.route]
        for name in route.ignore_fields:
            body.pop(name, None)
        for name, default in route.defaults.items():
            # Python holds that True == 1, which JSON does not.
            same_kind = isinstance(body.get(name), bool) == isinstance(default, bool)
            if name in body and body[name] == default and same_kind:
                del body[name]
        return body


def _ownership(plan: Plan) -> Ownership:
    if plan.resolved.options.source:
        return Ownership.SOURCE_EVENT
    if plan.resolved.ticket:
        return Ownership.KEYED
    if plan.work is Work.SPLIT:
        return Ownership.GATHERED
    return Ownership.OWN if plan.unshared else Ownership.SHARED


def _ticket(tenant: str, options: Options) -> str:
    """The key of the ticket that owns requests with these options, or nothing."""
    if source := options.source:
        owner = ("entity", source.entity) if source.entity else ("delivery", source.identity)
        return digest("webhook", tenant, source.name, *owner)
    name = options.job or options.idempotency_key
    return digest("once", tenant, name) if name else ""


@lru_cache(maxsize=4)
def planner_for(policy: bytes) -> Planner:
    """One planner per published policy, so a gateway and a worker in one process share work."""
    return Planner(Policy.model_validate_json(policy))
