"""The sources whose events become requests."""

from __future__ import annotations

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ..events.public import Tier
from ..events.topics import Topics
from .environment import Secret, secret_at, secret_of
from .fields import DAY_S, Address, Files, Label, Positive, Variable, Variables
from .policy import Section

# A longer burst is cut into several.
MAX_BURST_EVENTS, MAX_BURST_BYTES = 100, 4 * 2**20

Topic = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]


class EventSource(Section):
    """What webhooks and pipelines have in common."""

    tenant: str = Field(default="default", description="Whose requests these are.")
    url: str = Field(default="/v1/chat/completions", description="The API path for `body`.")
    body: dict[str, Any] = Field(description="The model request. Each string is a template.")
    workload: str | None = Field(default=None, description="Absent: the tenant's.")
    tier: Tier | None = Field(default=None, description="Absent: the workload's, or the tenant's.")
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
    burst: Literal["latest", "all", "each"] = Field(
        default="latest",
        description="Of an entity's burst, ask for the latest event, for all in one call, or for "
        "each in a call of its own.",
    )
    context: dict[Label, str] = Field(
        default={}, max_length=32, description="Templates that are copied into the result."
    )


class Webhook(EventSource):
    scheme: Literal[
        "standard", "github", "gitlab", "stripe", "shopify", "slack", "zendesk", "hmac", "token"
    ] = Field(description="How the sender proves itself.")
    secret_env: Variables = Field(
        default=[], description="One variable, or several while rotating."
    )
    secret_file: Files = Field(default=[], description="Or one file, or several.")
    header: str | None = Field(
        default=None, description="For `hmac` and `token`: the header that proves the sender."
    )
    algorithm: Literal["sha1", "sha256", "sha512"] = Field(default="sha256", description="`hmac`.")
    encoding: Literal["hex", "base64"] = Field(default="hex", description="For `hmac`.")
    prefix: str = Field(default="", description="Text before the signature or token.")
    timestamp_header: str | None = Field(
        default=None, description="For `hmac`: the signed text is then `timestamp.body`."
    )
    signed: str | None = Field(
        default=None,
        description="For `hmac`: a template of the signed text, from `body`, `timestamp`, "
        "`method`, `url`, `path` and `headers`.",
    )
    tolerance_s: Positive = Field(default=300, description="The oldest signature to accept.")
    delivery_id: str | None = Field(
        default=None, description="Template. Absent: the sender's own id, or the event's hash."
    )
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
        if self.signed and self.scheme != "hmac":
            raise ValueError("signed is only for the hmac scheme")
        if self.burst != "latest" and not self.entity:
            raise ValueError("burst needs entity, whose events make a burst")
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


class Pipeline(EventSource):
    from_topic: Topic = Field(description="The source. It is only ever read.")
    to_topic: Topic = Field(description="If it is missing, it is made like the source.")
    format: Literal["json", "debezium", "text"] = Field(
        default="json", description="Of the source's values."
    )
    into: str = Field(default="result", min_length=1, description="The field for the answer.")
    start: Literal["beginning", "end"] = Field(
        default="beginning", description="Where a new pipeline starts in the source."
    )
    entity: str | None = Field(default=None, description="Template. Absent: the record's key.")
    remember_days: Positive = Field(
        default=30, description="How long a key's last request and answer are remembered."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.context and self.into == "context":
            raise ValueError("into must not be context, which has those templates")
        return self


def check_topics(pipelines: Mapping[str, Pipeline], own: Topics) -> None:
    """Raises ValueError if one would read other tenants' data, or pay for its output for ever."""
    flow = TopologicalSorter[str]()
    for name, each in pipelines.items():
        if own.is_own(each.to_topic):
            raise ValueError(f"pipelines.{name}.to_topic is one of Carpool's own topics")
        if own.is_own(each.from_topic) and each.from_topic != own.replies(each.tenant):
            raise ValueError(f"pipelines.{name}.from_topic is one of Carpool's own topics")
        flow.add(each.to_topic, each.from_topic)
    try:
        flow.prepare()
    except CycleError as error:
        circle = " to ".join(error.args[1])
        raise ValueError(f"pipelines: one would read its own output, from {circle}") from None
