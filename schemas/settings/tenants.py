"""`[tenants]`: who may call, with which keys, and how much."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from .fields import Count, Label, Positive, Variable
from .policy import (
    TenantRules,
)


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
