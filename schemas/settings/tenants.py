"""`[tenants]`: who may call, with which keys, and how much."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from .environment import SecretSource
from .fields import Count, Label, Positive, Variable
from .policy import TenantRules


class Tenant(TenantRules):
    api_key_env: Variable | None = Field(default=None, description="Its key, named `default`.")
    api_key_file: Path | None = Field(default=None, description="Or this holds it.")
    keys: dict[Label, Variable] = Field(default={}, description="More keys: name = variable.")
    key_files: dict[Label, Path] = Field(default={}, description="More keys: name = file.")
    budget_usd: float | None = Field(default=None, ge=0, description="Needs `[prices]`.")
    budget_period: Literal["day", "month", "total"] = Field(default="month", description="In UTC.")
    rpm: Positive | None = Field(default=None, description="Its calls a minute, on all routes.")
    tpm: Positive | None = Field(default=None, description="Its tokens a minute, on all routes.")
    max_concurrency: Count | None = Field(default=None, description="Its calls at once.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if twice := self.keys.keys() & self.key_files.keys():
            raise ValueError(f"keys and key_files both have {min(twice)}")
        return self

    @property
    def key_sources(self) -> dict[str, SecretSource]:
        """By the key's name."""
        first = self.api_key_file or self.api_key_env
        return {**({"default": first} if first else {}), **self.keys, **self.key_files}
