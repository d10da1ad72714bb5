"""Many vectors in one stored record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from .answer import Answer

KEY_BYTES = 32


class Block(msgspec.Struct, gc=False, kw_only=True):
    """Vectors of one width from one attempt. Each stands for an `Answer` of its own."""

    v: Literal[1]
    form: Literal["block"]
    common: Answer  # Its `flight` names the block. Its tokens and cost are those of them all.
    keys: bytes  # The fingerprints, end to end.
    tokens: list[int]
    vectors: bytes  # Likewise.

    @classmethod
    def of(cls, common: Answer, *, keys: Sequence[str], answers: Sequence[Answer]) -> Block:
        tokens = [each.tokens_in for each in answers]
        usd = sum([each.usd for each in answers])
        return cls(
            v=1,
            form="block",
            common=replace(common, body=b"", tokens_in=sum(tokens), usd=usd),
            keys=bytes.fromhex("".join(keys)),
            tokens=tokens,
            vectors=b"".join([each.body for each in answers]),
        )

    @property
    def width(self) -> int:
        """Of one vector, in bytes."""
        return len(self.vectors) // len(self.tokens)

    @property
    def fingerprints(self) -> list[str]:
        return self.keys.hex(" ", KEY_BYTES).split()

    def answer(self, slot: int, key: str) -> Answer:
        vector = self.vectors[slot * self.width : (slot + 1) * self.width]
        return answer_in(self.common, slot=slot, key=key, vector=vector, tokens=self.tokens[slot])

    def answers(self) -> list[Answer]:
        return [self.answer(slot, key) for slot, key in enumerate(self.fingerprints)]


def answer_in(common: Answer, *, slot: int, key: str, vector: bytes, tokens: int) -> Answer:
    return replace(
        common,
        key=key,
        fingerprint=key,
        flight=flight_in(common.flight, slot),
        body=vector,
        tokens_in=tokens,
        usd=common.usd and common.usd * tokens / max(1, common.tokens_in),
    )


def flight_in(block: str, slot: int) -> str:
    """What the audit calls the flight of one of a block's vectors."""
    return f"{block}.{slot}"
