"""The sources whose events become requests."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from .environment import Secret, secret_at, secret_of
from .fields import DAY_S, Address, Files, Positive, Variable, Variables
from .policy import (
    Section,
)


class Webhook(Section):
    scheme: Literal["standard", "github", "gitlab", "stripe", "shopify", "hmac", "token"] = Field(
        description="How the sender proves itself."
    )
    secret_env: Variables = Field(
        default=[], description="One variable, or several while rotating."
    )
    secret_file: Files = Field(default=[], description="Or one file, or several.")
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
    callback_secret_file: Path | None = Field(default=None, description="Or this does.")
    callback_retry_s: Positive = Field(default=DAY_S, description="Then it is dead-lettered.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scheme in ("hmac", "token") and not self.header:
            raise ValueError(f"the {self.scheme} scheme needs header")
        if self.callback_url and not (self.callback_secret_env or self.callback_secret_file):
            raise ValueError("callback_url needs callback_secret_env or _file, to sign callbacks")
        if not (self.secret_file or "secret_env" in self.model_fields_set):
            raise ValueError("it needs secret_env or secret_file")
        return self

    def secrets(self, name: str) -> list[Secret]:
        """`name` is the webhook's."""
        sources = *self.secret_env, *self.secret_file
        return [secret_at(f"webhooks.{name}.secret", source) for source in sources]

    def callback_secret(self, name: str) -> Secret | None:
        setting = f"webhooks.{name}.callback_secret"
        return secret_of(setting, self.callback_secret_env, self.callback_secret_file)
