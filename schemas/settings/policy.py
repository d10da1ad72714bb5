"""The settings that decide what is shared and who may ask for what.

Workers publish these on `control`, so they hold no address and no secret.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    model_validator,
)

from ..dialects.table import DEFAULT_DIALECT, DIALECTS, dialect_of_kind, route_kinds
from ..events.public import Seconds, Share, Tier
from .fields import DAY_S

DEFAULT_EMBEDDING_TTL_S = 30 * DAY_S


def _known_kind(name: object) -> object:
    if name not in route_kinds():
        *others, last = map(repr, route_kinds())
        raise ValueError(f"Input should be {', '.join(others)} or {last}")
    return name


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="after")
    def _check_each_secret_has_one_source(self) -> Self:
        for name in self.model_fields_set:
            twin = name.removesuffix("_file") + "_env"
            # Several may be listed while a secret is rotated.
            if isinstance(getattr(self, twin, None), str) and getattr(self, name):
                raise ValueError(f"set {twin} or {name}, not both")
        return self


class Sharing(Section):
    window_ms: int = Field(
        default=0, ge=0, description="Hold a new flight this long before its call."
    )
    cache_ttl_s: Seconds = Field(default=120, description="0 shares only while in flight.")
    max_cache_ttl_s: Seconds = Field(default=3600, description="The most a caller may ask for.")
    max_waiters: int = Field(default=10_000, ge=1, description="Waiters on one flight.")
    whitespace: Literal["edges", "exact"] = Field(
        default="edges",
        description="`edges` ignores leading blank lines and trailing space of prompts.",
    )
    read_only_tools: list[str] = Field(
        default=[], description="Tools that every caller may safely run on one shared decision."
    )


class Overrides(Section):
    """Any of `[sharing]`, and the tier, for one tenant or workload."""

    window_ms: int | None = Field(default=None, ge=0)
    cache_ttl_s: Seconds | None = None
    max_cache_ttl_s: Seconds | None = None
    max_waiters: int | None = Field(default=None, ge=1)
    whitespace: Literal["edges", "exact"] | None = None
    read_only_tools: list[str] | None = None
    # Published only when set, because earlier releases refuse a field that they do not know.
    tier: Tier | None = Field(
        default=None,
        description="For requests that do not say. `economy` may wait for half price.",
        exclude_if=lambda tier: tier is None,
    )

    def over(self, sharing: Sharing) -> Sharing:
        """The given rules, with those that are set here in their place."""
        given = self.model_dump(include=set(Sharing.model_fields), exclude_none=True)
        return sharing.model_copy(update=given)


class Workload(Overrides):
    share: Share = Field(default="auto", description="For requests that do not say.")
    when: Literal["any", "schema", "snapshot"] = Field(
        default="any",
        description="Limits `always` to requests with an output schema, or a retrieval snapshot.",
    )


BUILT_IN_WORKLOADS = {
    "extraction": Workload(share="always", when="schema", cache_ttl_s=120),
    "rag": Workload(share="always", when="snapshot", cache_ttl_s=120),
    # A pipeline's jobs start minutes apart.
    "ci": Workload(share="always", cache_ttl_s=3600),
}


class TenantRules(Overrides):
    models: list[str] = Field(default=["*"], description="Patterns of the models it may use.")
    routes: list[str] | None = Field(default=None, description="The routes it may use.")
    workload: str | None = Field(default=None, description="For requests that name none.")
    max_priority: int = Field(
        default=9,
        ge=0,
        le=9,
        description="Higher ones are lowered to this. Priority counts between tenants only if set.",
    )

    def may_use(self, route: str) -> bool:
        return self.routes is None or route in self.routes


class RouteRules(Section):
    kind: Annotated[str, BeforeValidator(_known_kind)] = Field(
        default=DEFAULT_DIALECT.kinds[0].name,
        description="The API that the provider speaks.",
        json_schema_extra={"enum": [*route_kinds()]},
    )
    models: list[str] = Field(
        default=["*"],
        description="Patterns of the models it serves. The first matching route is used.",
    )
    embedding_ttl_s: Seconds | None = Field(
        default=None,
        description="Keep vectors on disk this long. Absent: 30 days, unless `cache_ttl_s` is 0.",
    )
    # Published only when set, because earlier releases refuse a field that they do not know.
    per_input_options: list[str] = Field(
        default=[],
        description="More embeddings fields that act on each input alone and leave vectors as "
        "floats. A request with any other unknown field is sent whole.",
        exclude_if=lambda names: not names,
    )
    ignore_fields: list[str] = Field(
        default=[], description="Top-level body fields left out of the fingerprint."
    )
    defaults: dict[str, Any] = Field(
        default={}, description="Top-level values that mean the same as leaving the field out."
    )
    forward_headers: list[str] = Field(
        default=[name for dialect in DIALECTS.values() for name in dialect.forward_headers],
        description="Caller headers that reach the provider, besides those of its API.",
    )
    allow_state: bool = Field(
        default=False,
        description="Let tenants that share its account use all that it stores, whoever made it.",
    )

    @property
    def dialect(self) -> str:
        """The name of the dialect that it speaks."""
        return dialect_of_kind(self.kind).name

    @property
    def passed_headers(self) -> set[str]:
        """The caller's headers that reach the provider, in lower case."""
        return {*map(str.lower, self.forward_headers), *dialect_of_kind(self.kind).own_headers}


class RoutePolicy(RouteRules):
    # A digest of the address, so that a route pointed elsewhere does not serve old answers.
    identity: str
    # Another tenant reaches this route's account by another route. It is published only when
    # true, because earlier releases refuse a policy with a field that they do not know.
    shares_account: bool = Field(default=False, exclude_if=lambda shares: not shares)


class Policy(Section):
    v: Literal[1] = 1
    partitions: int
    sharing: Sharing
    workloads: dict[str, Workload]
    aliases: dict[str, str]
    routes: dict[str, RoutePolicy]
    tenants: dict[str, TenantRules]
    timeout_s: float
    job_timeout_s: float
    retention_s: float

    @field_serializer("tenants")
    def _only_what_is_set(self, tenants: dict[str, TenantRules]) -> dict[str, Any]:
        """So that thousands of tenants fit in one record."""
        return {name: each.model_dump(exclude_defaults=True) for name, each in tenants.items()}
