"""Everything an operator can set, in `carpool.toml` or in `CARPOOL_*` variables."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from ..dialects.table import DIALECTS
from ..dialects.values import obj
from .accounts import account_of
from .policy import (
    BUILT_IN_WORKLOADS,
    Policy,
    RoutePolicy,
    RouteRules,
    Section,
    Sharing,
    TenantRules,
    Workload,
)

DAY_S = 86_400
_BROKER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w-]+(\.[\w-]+)*\.?)(:[0-6]?\d{1,4})?")
# Headers that carry secrets in any API. Each dialect names its own as well.
_CREDENTIALS = {"authorization", "x-api-key", "cookie"}


def _web_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be an http:// or https:// address")
    if parts.username or parts.password:
        raise ValueError("must not hold credentials; secrets come from the environment")
    return url


def _brokers(addresses: str) -> str:
    if not all(_BROKER.fullmatch(each.strip()) for each in addresses.split(",")):
        raise ValueError("must be host:port, or several with commas between")
    return addresses


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_fallback(value: object) -> object:
    return {"route": value} if isinstance(value, str) else value


Address = Annotated[str, AfterValidator(_web_address)]
Brokers = Annotated[str, AfterValidator(_brokers)]
# These become parts of topic names, paths and metric labels.
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Variables = Annotated[list[Variable], BeforeValidator(_as_list)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]


class Kafka(Section):
    bootstrap_servers: Brokers | None = Field(
        default=None, description="Absent: the embedded broker."
    )
    topic_prefix: Label = Field(
        default="carpool", description="Begins the topics' and the group's names."
    )
    partitions: Count = Field(default=16, description="Fixed once the topics exist.")
    replication_factor: Count | None = Field(
        default=None, description="For new topics. Absent: 3, or every broker if there are fewer."
    )
    create_topics: bool = Field(default=True, description="Off: an administrator makes them.")
    retention_days: Positive = Field(default=7, description="For topics that hold content.")
    audit_retention_days: Positive = Field(default=90, description="For `audit`.")
    disk_mb: Count = Field(
        default=10_240, description="For the embedded broker. Past it, old history is dropped."
    )
    session_timeout_s: Positive = Field(
        default=6, description="How long a dead worker keeps its partitions."
    )
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = Field(
        default="PLAINTEXT", description="How to connect to the brokers."
    )
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = Field(
        default="PLAIN", description="For the two SASL protocols."
    )
    sasl_username: str | None = Field(default=None, description="For SASL.")
    sasl_password_env: Variable | None = Field(default=None, description="Holds the SASL password.")
    ssl_ca_file: Path | None = Field(default=None, description="Absent: the system's authorities.")
    ssl_cert_file: Path | None = Field(default=None, description="For mutual TLS.")
    ssl_key_file: Path | None = Field(default=None, description="That certificate's key.")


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
    balance: Balance | None = Field(default=None, description="Poll the provider's balance.")

    @model_validator(mode="before")
    @classmethod
    def _use_the_services_day(cls, given: object) -> object:
        values = obj(given)
        for service in (dialect.service for dialect in DIALECTS.values()):
            if service and str(values.get("base_url")).startswith(f"https://{service.host}"):
                return {"day_timezone": service.day_timezone} | values
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

        DIALECTS[self.dialect].check_route(self)
        credentials = _CREDENTIALS.union(*(each.key_headers for each in DIALECTS.values()))
        if leaked := credentials.intersection(name.lower() for name in self.forward_headers):
            raise ValueError(f"forward_headers must not hold a credential: {min(leaked)}")
        try:
            ZoneInfo(self.day_timezone)
        except ZoneInfoNotFoundError:
            raise ValueError("day_timezone is not a known time zone") from None
        return self

    def limits_for(self, model: str) -> Limits:
        """The route's limits, with those that it sets for this model in their place."""
        own = self.limits.get(model, Limits()).model_dump(exclude_none=True)
        return Limits(**self.model_dump(include=set(Limits.model_fields)) | own)

    def policy(self, *, shares_account: bool = False) -> RoutePolicy:
        """The part of the route that is published: its rules, and a digest of its address."""
        address = f"{self.kind} {self.base_url.rstrip('/')} {self.api_version}"
        return RoutePolicy(
            identity=hashlib.sha256(address.encode()).hexdigest()[:16],
            shares_account=shares_account,
            **self.model_dump(include=set(RouteRules.model_fields)),
        )


class Price(Section):
    input: float = Field(ge=0, default=0, description="USD per million input tokens.")
    output: float = Field(ge=0, default=0, description="USD per million output tokens.")
    call: float = Field(ge=0, default=0, description="USD per answered call, as for images.")

    def of(self, tokens_in: int, tokens_out: int) -> float:
        return self.call + (tokens_in * self.input + tokens_out * self.output) / 1e6


class Tenant(TenantRules):
    api_key_env: Variable | None = Field(default=None, description="Its key, named `default`.")
    keys: dict[Label, Variable] = Field(default={}, description="More keys: name = variable.")
    budget_usd: float | None = Field(default=None, ge=0, description="Needs `[prices]`.")
    budget_period: Literal["day", "month", "total"] = Field(default="month", description="In UTC.")
    rpm: Positive | None = Field(default=None, description="Its calls a minute, on all routes.")
    tpm: Positive | None = Field(default=None, description="Its tokens a minute, on all routes.")
    max_concurrency: Count | None = Field(default=None, description="Its calls at once.")

    @property
    def key_variables(self) -> dict[str, str]:
        return ({"default": self.api_key_env} if self.api_key_env else {}) | self.keys


class Webhook(Section):
    scheme: Literal["standard", "github", "gitlab", "stripe", "shopify", "hmac", "token"] = Field(
        description="How the sender proves itself."
    )
    secret_env: Variables = Field(description="One variable, or several while rotating.")
    tenant: str = Field(default="default", description="Whose requests these are.")
    url: str = Field(default="/v1/chat/completions", description="The API path for `body`.")
    body: dict[str, Any] = Field(description="The model request. Each string is a template.")
    workload: str | None = Field(default=None, description="Absent: the tenant's.")
    header: str | None = Field(
        default=None, description="For `hmac` and `token`: the header that proves the sender."
    )
    algorithm: Literal["sha1", "sha256", "sha512"] = Field(default="sha256", description="`hmac`.")
    encoding: Literal["hex", "base64"] = Field(default="hex", description="For `hmac`.")
    prefix: str = Field(default="", description="Text before the signature or token.")
    timestamp_header: str | None = Field(
        default=None, description="For `hmac`: the signed text is then `timestamp.body`."
    )
    tolerance_s: Positive = Field(default=300, description="The oldest signature to accept.")
    delivery_id: str | None = Field(
        default=None, description="Template. Absent: the sender's own id, or the event's hash."
    )
    events: str | None = Field(
        default=None, description="Expression for the array of events within a delivery."
    )
    filter: str | None = Field(default=None, description="Expression; false ignores the event.")
    entity: str | None = Field(
        default=None, description="Template. Within a burst, the latest event per entity wins."
    )
    version: str | None = Field(default=None, description="Template that decides which is latest.")
    quiet_ms: int = Field(default=500, ge=0, description="A burst ends after this much quiet.")
    max_wait_ms: int = Field(default=5000, ge=0, description="A burst ends by this time anyway.")
    remember_days: Positive = Field(default=4, description="How long delivery ids are remembered.")
    callback_url: Address | None = Field(default=None, description="Each result is posted here.")
    callback_secret_env: Variable | None = Field(
        default=None, description="Holds the base64 secret that signs callbacks."
    )
    callback_retry_s: Positive = Field(default=DAY_S, description="Then it is dead-lettered.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scheme in ("hmac", "token") and not self.header:
            raise ValueError(f"the {self.scheme} scheme needs header")
        if self.callback_url and not self.callback_secret_env:
            raise ValueError("callback_url needs callback_secret_env, to sign callbacks")
        return self


class Worker(Section):
    memory_mb: Count = Field(
        default=512, description="For the whole process. The rest waits in Kafka."
    )
    store_mb: Count = Field(default=8192, description="Disk for vectors and long-lived answers.")
    max_calls: Count = Field(default=10_000, description="Provider calls at once.")


class Gateway(Section):
    admin_key_env: Variable | None = Field(default=None, description="Opens the dashboard.")
    tls_cert_file: Path | None = Field(default=None, description="Serve HTTPS with this.")
    tls_key_file: Path | None = Field(default=None, description="That certificate's key.")
    memory_mb: Count = Field(
        default=512, description="For the whole process. Requests past it get 503."
    )
    max_backlog: Count = Field(
        default=100_000, description="Shed a lane's requests when this many wait in Kafka."
    )
    body_timeout_s: Positive = Field(
        default=60, description="For a body to arrive, and for a caller to go on reading."
    )


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CARPOOL_", env_nested_delimiter="__", extra="forbid", frozen=True
    )

    workload: str | None = Field(default=None, description="For tenants that name none.")
    timeout_s: Positive = Field(default=600, description="The default deadline.")
    job_timeout_s: Positive = Field(default=DAY_S, description="The same, for jobs and webhooks.")
    grace_s: Positive = Field(
        default=30, description="How long running calls may go on after SIGTERM or a move."
    )
    kafka: Kafka = Field(default=Kafka(), description="The cluster, and Carpool's topics on it.")
    sharing: Sharing = Field(
        default=Sharing(), description="A tenant or a workload may override these."
    )
    workloads: dict[Label, Workload] = Field(
        default={}, description="Named sharing rules. `extraction`, `rag` and `ci` are built in."
    )
    aliases: dict[str, str] = Field(default={}, description="Other names for models.")
    routes: dict[Label, Route] = Field(default={}, description="Provider accounts.")
    prices: dict[str, Price] = Field(
        default={}, description="By model name or pattern, for budgets and reports."
    )
    tenants: dict[Label, Tenant] = Field(
        default={}, description="With none, there is one, `default`, with no key."
    )
    webhooks: dict[Label, Webhook] = Field(
        default={}, description="Each is served at `POST /webhooks/<name>`."
    )
    worker: Worker = Field(default=Worker(), description="Limits for each worker process.")
    gateway: Gateway = Field(default=Gateway(), description="For each gateway process.")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_: Any,
        **__: Any,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Only `load_settings` reads the variables, so settings made in code are just as given."""
        return (init_settings,)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        def known(setting: str, name: str | None, names: dict[str, Any]) -> None:
            if name is not None and name not in names:
                raise ValueError(f"{setting}: {name!r} is not one of {', '.join(names)}")

        workloads = self.all_workloads
        known("workload", self.workload, workloads)
        for name, route in self.routes.items():
            for step in route.fallback:
                known(f"routes.{name}.fallback", step.route, self.routes)
                if self.routes[step.route].dialect != route.dialect:
                    raise ValueError(f"routes.{name}.fallback: {step.route} has another dialect")
            mates = (other for other in self.routes.values() if other.pool == route.pool)
            if route.pool and any(mate.dialect != route.dialect for mate in mates):
                raise ValueError(f"routes.{name}.pool: {route.pool} has routes of two dialects")
            capped = route.usd_per_day or any(own.usd_per_day for own in route.limits.values())
            if capped and not self.prices:
                raise ValueError(f"routes.{name}.usd_per_day needs [prices]")
        for name, tenant in self.tenants.items():
            known(f"tenants.{name}.workload", tenant.workload, workloads)
            for route_name in tenant.routes or ():
                known(f"tenants.{name}.routes", route_name, self.routes)
            if tenant.budget_usd is not None and not self.prices:
                raise ValueError(f"tenants.{name}.budget_usd needs [prices]")
        for name, webhook in self.webhooks.items():
            known(f"webhooks.{name}.tenant", webhook.tenant, self.all_tenants)
            known(f"webhooks.{name}.workload", webhook.workload, workloads)
        return self

    @property
    def all_tenants(self) -> dict[str, Tenant]:
        return self.tenants or {"default": Tenant()}

    @property
    def all_workloads(self) -> dict[str, Workload]:
        return BUILT_IN_WORKLOADS | {
            name: BUILT_IN_WORKLOADS.get(name, own).model_copy(
                update=own.model_dump(exclude_unset=True)
            )
            for name, own in self.workloads.items()
        }

    @property
    def retention_s(self) -> float:
        """How long content is kept: at least as long as unfinished work may refer to it."""
        retries = (self.job_timeout_s + hook.callback_retry_s for hook in self.webhooks.values())
        return max(self.kafka.retention_days * DAY_S, self.timeout_s, self.job_timeout_s, *retries)

    @property
    def kept_retention_s(self) -> float:
        """How long reusable answers are kept: at least as long as any setting reuses them."""
        rules = [self.sharing, *self.workloads.values(), *self.tenants.values()]
        return max(
            self.retention_s,
            DAY_S,
            *(max(rule.cache_ttl_s or 0, rule.max_cache_ttl_s or 0) for rule in rules),
            *(route.embedding_ttl_s or 0 for route in self.routes.values()),
            *(hook.remember_days * DAY_S for hook in self.webhooks.values()),
        )

    def _shares_account(self, name: str) -> bool:
        """Whether a route looks like one tenant's own, but another tenant reaches its account.

        Fallbacks need no thought: a tenant falls back only to routes that it may use.
        """
        route, tenants = self.routes[name], self.all_tenants.values()
        if route.allow_state or sum(tenant.may_use(name) for tenant in tenants) != 1:
            return False
        account = account_of(route.base_url, route.api_key_env)
        twins = [
            other_name
            for other_name, other in self.routes.items()
            if account.may_be(account_of(other.base_url, other.api_key_env))
        ]
        return sum(any(map(tenant.may_use, twins)) for tenant in tenants) > 1

    def policy(self) -> Policy:
        """The part of the settings that workers publish, so that callers plan as they do."""
        return Policy(
            partitions=self.kafka.partitions,
            sharing=self.sharing,
            workloads=self.all_workloads,
            aliases=self.aliases,
            routes={
                name: route.policy(shares_account=self._shares_account(name))
                for name, route in self.routes.items()
            },
            tenants={
                name: TenantRules(
                    **tenant.model_dump(include=set(TenantRules.model_fields) - {"workload"}),
                    workload=tenant.workload or self.workload,
                )
                for name, tenant in self.all_tenants.items()
            },
            timeout_s=self.timeout_s,
            job_timeout_s=self.job_timeout_s,
            retention_s=self.retention_s,
        )
