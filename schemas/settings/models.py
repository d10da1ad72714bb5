"""Everything an operator can set, in `carpool.toml` or in `CARPOOL_*` variables."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from ..events.public import Source
from ..events.topics import Topics
from .accounts import account_of
from .environment import Secret, secret_of
from .fields import DAY_S, Count, Label, Positive, Variable
from .kafka import Kafka
from .policy import (
    BUILT_IN_WORKLOADS,
    DEFAULT_EMBEDDING_TTL_S,
    Policy,
    Section,
    Sharing,
    TenantRules,
    Workload,
)
from .prices import Price
from .routes import Route
from .sources import EventSource, Pipeline, Webhook, check_topics
from .tenants import Tenant


class Worker(Section):
    memory_mb: Count = Field(
        default=512, description="For the whole process. The rest waits in Kafka."
    )
    store_mb: Count = Field(default=8192, description="Disk for vectors and long-lived answers.")
    max_calls: Count = Field(default=10_000, description="Provider calls at once.")


class Gateway(Section):
    admin_key_env: Variable | None = Field(default=None, description="Opens the dashboard.")
    admin_key_file: Path | None = Field(default=None, description="Or this holds that key.")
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

    @property
    def admin_key(self) -> Secret | None:
        return secret_of("gateway.admin_key", self.admin_key_env, self.admin_key_file)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CARPOOL_", env_nested_delimiter="__", extra="forbid", frozen=True
    )

    workload: str | None = Field(default=None, description="For tenants that name none.")
    timeout_s: Positive = Field(default=600, description="The default deadline.")
    job_timeout_s: Positive = Field(default=DAY_S, description="The same, for jobs and events.")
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
        default={}, description="By model name or pattern. Others have their list prices."
    )
    tenants: dict[Label, Tenant] = Field(
        default={}, description="With none, there is one, `default`, with no key."
    )
    webhooks: dict[Label, Webhook] = Field(
        default={}, description="Each is served at `POST /webhooks/<name>`."
    )
    pipelines: dict[Label, Pipeline] = Field(
        default={}, description="Each enriches the records of one topic into another."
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
        for setting, source in self._sources.items():
            known(f"{setting}.tenant", source.tenant, self.all_tenants)
            known(f"{setting}.workload", source.workload, workloads)
        check_topics(self.pipelines, Topics(self.kafka.topic_prefix))
        return self

    def settings_of(self, source: Source) -> EventSource | None:
        return (
            self.pipelines.get(source.pipeline)
            if source.pipeline
            else self.webhooks.get(source.name)
        )

    @property
    def _sources(self) -> dict[str, EventSource]:
        """By their setting."""
        sections = {"webhooks": self.webhooks, "pipelines": self.pipelines}
        return {
            f"{kind}.{name}": each for kind, own in sections.items() for name, each in own.items()
        }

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
            *(source.remember_days * DAY_S for source in self._sources.values()),
        )

    @property
    def vectors_retention_s(self) -> float:
        """What `results.kept` is asked for. A service may allow as little as `kept_retention_s`."""
        # A command sees no route if the workers got theirs from --upstream or a key.
        by_default = None in ([route.embedding_ttl_s for route in self.routes.values()] or [None])
        default_s = DEFAULT_EMBEDDING_TTL_S if by_default and self.sharing.cache_ttl_s else 0
        return max(self.kept_retention_s, default_s)

    def _sharing_accounts(self) -> set[str]:
        """The routes that look like one tenant's own, though another tenant reaches their account.

        Fallbacks need no thought: a tenant falls back only to routes that it may use.
        """
        users: dict[str, set[str]] = {name: set() for name in self.routes}
        for tenant, rules in self.all_tenants.items():
            for name in self.routes if rules.routes is None else rules.routes:
                users[name].add(tenant)
        accounts = {name: account_of(name, route) for name, route in self.routes.items()}
        return {
            name
            for name, route in self.routes.items()
            if not route.allow_state
            and len(own := users[name]) == 1
            and any(
                accounts[name].may_be(accounts[other]) and users[other] - own for other in users
            )
        }

    def policy(self) -> Policy:
        """The part of the settings that workers publish, so that callers plan as they do."""
        sharing_accounts = self._sharing_accounts()
        return Policy(
            partitions=self.kafka.partitions,
            sharing=self.sharing,
            workloads=self.all_workloads,
            aliases=self.aliases,
            routes={
                name: route.policy(shares_account=name in sharing_accounts)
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
