"""Moderations, token counts, and the rerankers that many servers have beside OpenAI's API."""

from __future__ import annotations

from ...bodies.fingerprint import Json
from ..generation import Reading, Traits
from ..lookups import Lookup, TokenCount
from ..values import count_of, obj


class Moderations(Lookup):
    path = "/v1/moderations"
    default_model = "omni-moderation-latest"
    result_fields = ("results",)


class InputTokens(TokenCount):
    path = "/v1/responses/input_tokens"

    def traits(self, body: Json) -> Traits:
        # The same request has another answer after each turn.
        return Traits(changes_state="a conversation" if body.get("conversation") else "")


class Rerank(Lookup):
    path = "/v1/rerank"
    result_fields = ("results", "data")
    may_refer = False  # A document may be any object.

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        super().read(reading, data, streamed)
        usage = obj(data.get("usage"))
        reading.tokens_in = count_of(usage.get("total_tokens") or usage.get("prompt_tokens"))


class RerankV2(Rerank):
    path = "/v2/rerank"
