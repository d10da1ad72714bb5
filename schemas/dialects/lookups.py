"""Endpoints that draw nothing at random, so that one answer is right for every caller."""

from __future__ import annotations

from typing import ClassVar

from ..bodies.fingerprint import Json
from .generation import Contract, Generation, Reading, Traits


class Lookup(Generation):
    """It scores or counts what it is given, every character of it, and never streams."""

    result_fields: ClassVar[tuple[str, ...]]  # A complete answer has one of these.

    def traits(self, body: Json) -> Traits:
        return Traits()

    def trim_prompts(self, body: Json) -> None:
        return None

    def contract(self, body: Json) -> Contract:
        return Contract()

    def read(self, reading: Reading, data: Json, streamed: bool) -> None:
        reading.ended = True
        if any(data.get(name) not in (None, []) for name in self.result_fields):
            reading.filled.add(0)


class TokenCount(Lookup):
    result_fields = ("input_tokens", "totalTokens")
    uses_tokens = False
