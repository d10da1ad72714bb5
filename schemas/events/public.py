"""The public events: what a producer writes to `requests`, and what it reads back."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, model_validator

MAX_BODY_BYTES = 32 * 2**20
MAX_NAME_CHARS = 256
MAX_INPUTS = 20_000
MAX_COLUMN_INPUTS = 128
DEFAULT_PRIORITY = 5
MAX_CONTEXT_CHARS = 4096
WEBHOOK = "webhook:"  # And then its name: the caller of a webhook's events.
PIPELINE = "pipeline:"  # And then its name: the caller of a pipeline's events.

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
HeaderText = Annotated[str, Field(max_length=1024, pattern=r"^[ -~]*$")]
Share = Literal["auto", "always", "never"]
Tier = Literal["standard", "economy"]
Method = Literal["POST", "GET", "PATCH", "DELETE"]


class Source(BaseModel):
    """The webhook delivery, or the pipeline's record, that a request is for."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    webhook: Name | None = None
    pipeline: Name | None = Field(default=None, description="In place of `webhook`.")
    delivery: Name = Field(description="The sender's delivery id; the same on a redelivery.")
    digest: Name | None = Field(
        default=None, description="If the id is not signed, the hash that stands in for it."
    )
    event: Name | None = None
    entity: Name | None = None
    version: int | float | None = Field(default=None, description="A time is in Unix seconds.")
    part: int | None = Field(default=None, description="Among the events of a pipeline's record.")
    context: dict[Name, Annotated[str, Field(max_length=MAX_CONTEXT_CHARS)]] | None = Field(
        default=None, description="What the `context` templates gave."
    )
    burst: list[Name] | None = Field(
        default=None,
        description='On a result, with `burst = "all"`: each `delivery` that it is for.',
    )
    sequence: int | None = Field(
        default=None, description="On a result: orders an entity's events if `version` does not."
    )
    redrive_of: int | None = Field(
        default=None,
        ge=0,
        lt=2**63,
        description="On a redriven delivery, the offset that it first had.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.webhook) == bool(self.pipeline):
            raise ValueError("it needs either webhook or pipeline")
        return self

    @property
    def name(self) -> str:
        """No webhook has the name of a pipeline."""
        return self.webhook or f"{PIPELINE}{self.pipeline}"

    @property
    def identity(self) -> str:
        return self.digest or self.delivery


class Column(BaseModel):
    """Where a column's inputs stand in the request that they were taken from."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    places: list[Annotated[int, Field(ge=0, lt=MAX_INPUTS)]] = Field(
        default=[], max_length=MAX_COLUMN_INPUTS, description="Each input's index there."
    )
    of: Annotated[int, Field(ge=0, le=MAX_INPUTS)] = Field(
        default=0, description="How many inputs that request has. 0 for rows of a file."
    )


class Options(BaseModel):
    """The part of a request that duplicates have in common, apart from the body."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    v: Literal[1] = Field(default=1, description="The event format's version.")
    kind: Literal["request", "cancel", "poll", "event"] = Field(
        default="request",
        description="`cancel` withdraws this caller's request with the same `id`, or a `job`. "
        "`poll` asks for the outcome of a `job`. `event` is set by Carpool on an event of a "
        "`source` that a worker is to render.",
    )
    tenant: Name | None = Field(
        default=None, description="May be left out when only `default` exists."
    )
    url: Annotated[str, Field(max_length=4096)] = Field(
        default="",
        description="The API path, such as `/v1/chat/completions`. It may have a query if the "
        "request passes through.",
    )
    method: Method = Field(default="POST", description="For a request that passes through.")
    dialect: Name | None = Field(
        default=None, description="Whose path it is, if several APIs have it. Absent: OpenAI's."
    )
    content_type: HeaderText | None = Field(
        default=None, description='Of a body that is not JSON. It is then `{"base64": "..."}`.'
    )
    timeout_s: Seconds | None = Field(
        default=None, description="Counted from the record's timestamp."
    )
    priority: Annotated[int, Field(ge=0, le=9)] = Field(
        default=DEFAULT_PRIORITY,
        description="Higher goes first within a tenant. Capped by its `max_priority`.",
    )
    share: Share = Field(
        default="auto", description="Whether equivalent requests may share a call."
    )
    tier: Tier | None = Field(
        default=None,
        description="`economy` may wait for half price. Absent: the workload's, or the tenant's.",
    )
    cache_ttl_s: Seconds | None = Field(
        default=None, description="The oldest answer to accept. Capped by `max_cache_ttl_s`."
    )
    refresh: bool = Field(default=False, description="Call again, and replace the cached answer.")
    workload: Name | None = Field(default=None, description="A named set of sharing rules.")
    schema_version: Name | None = Field(default=None, description="Part of the fingerprint.")
    retrieval_snapshot: Name | None = Field(default=None, description="Part of the fingerprint.")
    files: Annotated[list[Name], Field(max_length=1000)] = Field(
        default=[], description="Ids of files that the answer depends on. Part of the fingerprint."
    )
    headers: dict[Name, HeaderText] = Field(
        default={}, description="For the provider. Only the route's `forward_headers` are sent."
    )
    idempotency_key: Name | None = Field(
        default=None, description="Requests with one key get one answer, for 24 hours."
    )
    job: Name | None = Field(
        default=None, description="Names the request as a job, whose outcome is kept for `poll`."
    )
    wait_for_route: bool = Field(
        default=True, description="Wait out a provider's outage until the deadline, or fail early."
    )
    key_name: Name | None = Field(default=None, description="The API key's name, for audit.")
    grouped: bool = Field(
        default=False, description="Let one reply answer many ids, through `also`."
    )
    redrive: bool = Field(
        default=False, description="Set by `carpool dlq redrive`: a stored failure is tried again."
    )
    rendered: Literal["text", "array"] | None = Field(
        default=None, description="Set by the gateway, for replay, when it reshapes the answer."
    )
    packed: Name | None = Field(
        default=None, description="Set by Carpool on one input of a split embeddings request."
    )
    column: Column | None = Field(
        default=None, description="Set by Carpool on inputs to embed that travel in one record."
    )
    source: Source | None = Field(
        default=None, description="Set by the gateway on a webhook delivery."
    )


class Request(Options):
    """An event on `<prefix>.requests`. A field that is `null` counts as absent."""

    id: Name | int = Field(description="Chosen by the caller, and repeated in the reply as text.")
    caller: Name | int = Field(description="The key of the reply.")
    body: dict[str, Any] | None = Field(default=None, description="The provider's request body.")
    deadline: AwareDatetime | None = Field(default=None, description="In place of `timeout_s`.")
    traceparent: str | None = Field(default=None, description="W3C trace context.")


class Error(BaseModel):
    code: str
    message: str
    retryable: bool
    retry_after_s: float | None = None


class Reply(BaseModel):
    """An event on `<prefix>.replies.<tenant>`. Replies may repeat: the first final one counts."""

    v: Literal[1] = Field(default=1, description="The event format's version.")
    id: str = Field(description="The request's.")
    caller: str = Field(description="The request's.")
    status: Literal["ok", "error", "expired", "shed", "cancelled", "part", "pending"] = Field(
        description="`part` is not final. `pending` answers a poll of an unfinished job."
    )
    served: Literal["called", "joined", "cached"] | None = Field(
        default=None, description="Whether it made the call, joined one, or came from the cache."
    )
    fingerprint: str | None = Field(default=None, description="Equal for equivalent requests.")
    flight: str | None = Field(default=None, description="The flight that got the answer.")
    route: str | None = Field(default=None, description="The route that answered.")
    unshared: str | None = Field(default=None, description="Why the request could not be shared.")
    http_status: int | None = Field(
        default=None, description="The provider's, or one that fits the error."
    )
    error: Error | None = Field(
        default=None, description="Present unless the status is `ok`, `part` or `pending`."
    )
    answered_at: float | None = Field(
        default=None, description="When the provider answered (Unix time)."
    )
    reusable_until: float | None = Field(
        default=None, description="Absent if the answer is not cached."
    )
    tokens: tuple[int, int] | None = Field(default=None, description="Input and output tokens.")
    usd: float | None = Field(default=None, description="What the answer cost, if it has a price.")
    also: list[str] = Field(default=[], description="More ids that this answers, with `grouped`.")
    source: Source | None = Field(default=None, description="The webhook delivery, if any.")
    content_type: str | None = Field(default=None, description="Of `text`.")
    encoding: Literal["base64"] | None = Field(
        default=None, description="Of `text`, if the answer is not UTF-8, as sound is not."
    )
    headers: dict[str, str] = Field(
        default={},
        description="Those of the provider's that go with an answer that passes through.",
    )
    provider_request_id: str | None = Field(
        default=None, description="The provider's id for the call that answered."
    )
    attempt: str | None = Field(
        default=None, description="The provider call. Parts of different attempts never join up."
    )
    at: int = Field(
        default=0, description="How many UTF-8 bytes of the attempt come before `text`."
    )
    text: str | None = Field(
        default=None,
        description="In place of `body`: part of a stream, of a large body, or non-JSON.",
    )
    body: Any = Field(default=None, description="The provider's answer.")
