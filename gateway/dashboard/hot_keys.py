"""Counts by fingerprint, in memory that does not grow with traffic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...schemas.stored.audit import AuditRecord

# A key that falls out of this many starts counting again.
_KEYS_KEPT = 32


@dataclass(slots=True)
class Key:
    """A fingerprint, and how many of its requests are of interest."""

    fingerprint: str
    tenant: str
    model: str
    count: int = 0
    tokens: int = 0


class Keys:
    """Counts by fingerprint. When there are too many, only the highest are kept."""

    def __init__(self) -> None:
        self.keys: dict[str, Key] = {}

    def add(self, record: AuditRecord, count: int) -> None:
        name = record.fingerprint
        key = self.keys.get(name)
        if key is None:
            if len(self.keys) >= 4 * _KEYS_KEPT:
                self.keys = {each.fingerprint: each for each in top([self], _KEYS_KEPT)}
            key = self.keys[name] = Key(fingerprint=name, tenant=record.tenant, model=record.model)
        key.count += count
        key.tokens += count * (record.tokens_in + record.tokens_out)


def top(parts: Iterable[Keys], limit: int) -> list[Key]:
    counts, tokens, known = Counter[str](), Counter[str](), dict[str, Key]()
    for part in parts:
        known |= part.keys
        for name, key in part.keys.items():
            counts[name] += key.count
            tokens[name] += key.tokens
    return [
        replace(known[name], count=n, tokens=tokens[name]) for name, n in counts.most_common(limit)
    ]
