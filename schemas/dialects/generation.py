"""Endpoints whose requests are sent and shared whole."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec

from ..bodies.fingerprint import Json
from .endpoint import Endpoint, SharedAs
from .prompts import Block
from .values import invalid

ACTING_TOOL = "a hosted tool that may act"  # A value of `Traits.changes_state`.


class Traits(msgspec.Struct):
    """The facts about a request that decide whether it may be shared."""

    sampled: bool = False
    has_schema: bool = False
    tools: list[str] = []  # Those the model may choose to use.
    changes_state: str = ""  # What makes it change state, if anything.
    max_output_tokens: int = 0
    # Any of these may ask for live data, as a search option does.
    unknown_fields: list[str] = []


@dataclass(frozen=True, slots=True)
class SchemaRules:
    """How a provider reads a schema that it has promised to keep to."""

    enforced: frozenset[str] = frozenset()  # The keywords that it is known to enforce.
    one_of_is_any_of: bool = False


@dataclass(slots=True)
class Contract:
    """What the caller asked the answer to look like, and how much of that is promised."""

    json: bool = False
    schema: Json | None = None
    tools: dict[str, Json | None] = field(default_factory=dict[str, Json | None])
    strict: bool = False  # `json` and `schema` are promised, and not only asked for.
    strict_tools: set[str] = field(default_factory=set[str])  # Their arguments are promised.
    rules: SchemaRules = SchemaRules()


class Reading(msgspec.Struct):
    """What a provider has said so far, in a whole answer or in the events of a stream."""

    ended: bool = False  # It gave a reason for stopping, so nothing is missing.
    cut: bool = False  # It refused, or stopped for a reason that is not known to be clean.
    unread: bool = False  # Part of it has a shape that Carpool cannot read.
    live: bool = False  # It cites sources that the provider looked up.
    failed: bool = False  # It reported an error, in spite of HTTP 200.
    closing: bool = False  # From here on, an SDK would take the stream for a success.
    other_calls: bool = False  # It called a tool that takes no JSON, in place of answering.
    tokens_in: int = 0
    tokens_out: int = 0
    # Of `tokens_in`: those read from the provider's prompt cache, and those written to it.
    tokens_cached: int = 0
    tokens_written: int = 0
    tokens_written_1h: int = 0
    tier: str = ""  # That served it, in lower case, if the provider says.
    images: int = 0
    texts: dict[int, str] = {}  # By choice.
    calls: dict[object, list[str]] = {}  # Name, JSON.
    # The number and id of the call that a fragment continues, by its choice and index.
    last_calls: dict[object, tuple[int, str]] = {}
    open_choices: set[int] = set()
    # The choices that hold something besides text, such as a call or an image.
    filled: set[int] = set()

    @property
    def complete(self) -> bool:
        """Whether it is known to have finished cleanly, with some content in every choice."""
        if self.cut or self.failed or not self.ended or not (self.texts or self.filled):
            return False
        return all(index in self.filled or text.strip() for index, text in self.texts.items())


class Generation(Endpoint):
    """An endpoint whose request is sent whole, and answered whole or as a stream."""

    shared_as = SharedAs.WHOLE
    cache_settings: ClassVar[tuple[str, ...]] = ()  # Fields that must match for a cached prefix.
    marker_words: ClassVar[tuple[bytes, ...]] = ()  # A body with one of these has cache markers.
    tier_fields: ClassVar[tuple[str, ...]] = ()  # The spellings of the field that asks for flex.
    usual_tier: ClassVar[str] = ""  # Its value for the ordinary price, if absence may mean another.
    in_batches: ClassVar[bool] = False  # The Batch API takes it.

    @abstractmethod
    def traits(self, body: Json) -> Traits:
        """The facts that decide whether this request may be shared."""

    @abstractmethod
    def trim_prompts(self, body: Json) -> None:
        """Drop the whitespace at the edges of system and user text, in place."""

    @abstractmethod
    def contract(self, body: Json) -> Contract:
        """What this request asks its answer to look like."""

    @abstractmethod
    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        """Add a whole answer, or one event of a stream, with the usage that it reports."""

    def blocks(self, body: Json) -> list[Block]:
        """The prompt in the order that the provider reads it. Empty if it caches none."""
        return []

    def caches_at_markers(self, model: str) -> bool:
        """Whether this model is known to cache a prefix only where a marker ends it."""
        return False

    def mark(self, block: Block) -> None:
        """Ask the provider to cache the prompt up to the end of one of its `blocks`."""
        raise NotImplementedError

    def shows_work(self, event: Json) -> bool:
        """Whether this event of a stream can only have come after the prompt was read."""
        return True

    def with_schema(self, body: Json, schema: Json) -> Json:
        """The request, made to ask for JSON that fits. Raises Refusal if the API cannot."""
        raise invalid(f"Carpool cannot ask {self.path} for an answer that fits a schema")

    def ran_a_tool(self, data: Json) -> bool:
        """Whether an answer or event shows that the provider ran a tool that may act.

        It may have done so whatever the request seemed to offer it.
        """
        return False
