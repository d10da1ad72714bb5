"""`[routes]`: providers' accounts, and their limits."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..dialects.table import DIALECTS
from ..dialects.values import obj
from .environment import Secret, secret_of
from .fields import Address, Count, Label, Positive, Variable, as_list
from .policy import RoutePolicy, RouteRules, Section

# Headers that carry secrets in any API. Each dialect names its own as well.
_CREDENTIALS = {"authorization", "x-api-key", "cookie"}


def _as_fallback(value: object) -> object:
    return {"route": value} if isinstance(value, str) else value


class Limits(Section):
    """For one model on one route, across all workers."""

    rpm: Positive | None = Field(default=None, description="Calls a minute.")
    tpm: Positive | None = Field(default=None, description="Tokens a minute.")
    rpd: Count | None = Field(default=None, description="Calls a day.")
    max_concurrency: Count | None = Field(default=None, description="Calls at once.")
    usd_per_day: Positive | None = Field(default=None, description="Needs `[prices]`.")


class Fallback(Section):
    route: str = Field(description="The route to try.")
    model: str | None = Field(default=None, description="Absent: the same model.")


class Balance(Section):
    url: Address = Field(description="Asked with the route's key.")
    field: str = Field(description="Dotted path to the amount left in the reply.")
    interval_s: Positive = Field(default=60, description="Between polls.")


class Route(RouteRules, Limits):
    base_url: Address = Field(description="Only `openai` has a version segment in it.")
    api_key_env: Variable | None = Field(default=None, description="Holds the provider's key.")
    api_key_file: Path | None = Field(default=None, description="Or this does.")
    api_version: str | None = Field(default=None, description="Azure's `api-version`.")
    limits: dict[str, Limits] = Field(default={}, description="Other limits for named models.")
    day_timezone: str = Field(
        default="UTC", description="Where the provider's day begins. Pacific at Gemini's address."
    )
    pool: Label | None = Field(
        default=None, description="Routes with the same name here stand in for each other."
    )
    fallback: list[Annotated[Fallback, BeforeValidator(_as_fallback)]] = Field(
        default=[], description="Routes to try in order, as names or `{route, model}`."
    )
    fallback_after_s: float = Field(
        default=5, ge=0, description="A longer pause sends work to the fallback."
    )
    max_attempts: Count = Field(
        default=5, description="A flight's calls on this route, besides 429s."
    )
    on_violation: Literal["retry", "reroute", "dead_letter", "pass"] = Field(
        default="retry", description="What follows an answer that breaks its output contract."
    )
    connect_timeout_s: Positive = Field(default=10, description="The longest wait to connect.")
    read_timeout_s: Positive = Field(default=600, description="The longest silence in a call.")
    total_timeout_s: Positive = Field(default=1800, description="The longest call.")
    outage_wait_s: float = Field(
        default=10, ge=0, description="How long an HTTP caller waits for a route that is down."
    )
    check_models: bool = Field(
        default=True, description="Refuse an unlisted model for a while, once a call has."
    )
    max_batch_inputs: Count | None = Field(
        default=None, description="Embedding inputs a call. Absent: 2,048, or 100 for Gemini."
    )
    max_batch_tokens: Count = Field(default=300_000, description="Embedding tokens a call.")
    max_batch_bytes: Count = Field(default=1_900_000, description="Embedding input bytes a call.")
    share_prefixes: bool = Field(
        default=True, description="Hold and mark requests so that a shared prefix is cached once."
    )
    economy: Annotated[list[Literal["flex", "batch"]], BeforeValidator(as_list)] | None = Field(
        default=None,
        description="Its half-price tiers, best first. Absent: those known for its address.",
    )
    batch_min_s: Positive = Field(
        default=3600, description="A request goes in a batch only if it has this long left."
    )
    balance: Balance | None = Field(default=None, description="Poll the provider's balance.")

    @model_validator(mode="before")
    @classmethod
    def _use_the_services_day(cls, given: object) -> object:
        values = obj(given)
        for service in (dialect.service for dialect in DIALECTS.values()):
            if service and service.is_at(str(values.get("base_url"))):
                return {"day_timezone": service.day_timezone} | values
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

        DIALECTS[self.dialect].check_route(self)
        credentials = _CREDENTIALS.union(*(each.key_headers for each in DIALECTS.values()))
        if leaked := credentials.intersection(name.lower() for name in self.forward_headers):
            raise ValueError(f"forward_headers must not hold a credential: {min(leaked)}")
        if lacking := set(self.economy or ()).difference(DIALECTS[self.dialect].tiers):
            raise ValueError(f"economy: Carpool has no {min(lacking)} tier for a {self.kind} route")
        try:
            ZoneInfo(self.day_timezone)
        except ZoneInfoNotFoundError:
            raise ValueError("day_timezone is not a known time zone") from None
        return self

    def api_key(self, name: str) -> Secret | None:
        """`name` is the route's."""
        return secret_of(f"routes.{name}.api_key", self.api_key_env, self.api_key_file)

    @property
    def identity(self) -> str:
        """A digest of its address."""
        address = f"{self.kind} {self.base_url.rstrip('/')} {self.api_version}"
        return hashlib.sha256(address.encode()).hexdigest()[:16]

    @property
    def tiers(self) -> tuple[str, ...]:
        """The half-price tiers that it offers, best first."""
        given = self.economy
        return DIALECTS[self.dialect].usual_tiers(self) if given is None else tuple(given)

    def limits_for(self, model: str) -> Limits:
        """The route's limits, with those that it sets for this model in their place."""
        own = self.limits.get(model, Limits()).model_dump(exclude_none=True)
        return Limits(**self.model_dump(include=set(Limits.model_fields)) | own)

    def policy(self, *, shares_account: bool = False) -> RoutePolicy:
        """The part of the route that is published: its rules, and a digest of its address."""
        return RoutePolicy(
            identity=self.identity,
            shares_account=shares_account,
            **self.model_dump(include=set(RouteRules.model_fields)),
        )
