"""Which prefixes the cluster has seen, who is about to send each, and which are cached. Pure.

Every worker folds the same visits in the order that they have on `control`, so all agree on who is
first in a prefix's line. If they do not, the cost is a wasted write or a bounded wait.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import islice

import msgspec

from ...schemas.stored.discounts import JOINING, Visit

# The shortest time for which providers keep a prefix is five minutes from its last use.
KEPT_S = 270
_MAX_PREFIXES = 50_000


class Prefix(msgspec.Struct, gc=False):
    seen: int = 0  # Requests that had it.
    seen_at: float = 0
    served: int = 0  # Those that the provider has read it for, since it was last cold.
    served_at: float = 0
    line: dict[str, None] = {}  # Unfinished visits, in order.

    def times_served(self, now: float) -> int:
        return self.served if now - self.served_at < KEPT_S else 0

    def is_among_first(self, visit: str, count: int) -> bool:
        return len(self.line) < count or visit in islice(self.line, count)


class Board:
    def __init__(self) -> None:
        self._prefixes: dict[str, Prefix] = {}  # The latest seen come last.
        self._lined_up: dict[str, list[str]] = {}  # The keys of each unfinished visit.

    def __getitem__(self, key: str) -> Prefix:
        return self._prefixes.get(key) or Prefix()

    def see(self, keys: Iterable[str], now: float) -> None:
        """Count a request."""
        prefixes = self._prefixes
        for key in keys:
            if (prefix := prefixes.pop(key, None)) is None:
                prefix = Prefix()
            elif now - prefix.seen_at > KEPT_S and not (prefix.line or prefix.times_served(now)):
                prefix.seen = 0
            prefix.seen, prefix.seen_at = prefix.seen + 1, now
            prefixes[key] = prefix
        if len(prefixes) > _MAX_PREFIXES:
            self._prefixes = dict(islice(prefixes.items(), _MAX_PREFIXES // 4, None))

    def apply(self, visit: Visit, now: float) -> set[str]:
        """Returns the prefixes whose lines have moved up, or that are now cached."""
        known = self._prefixes.get
        if visit.step in JOINING:
            self._lined_up[visit.id] = visit.keys
            for prefix in filter(None, map(known, visit.keys)):
                prefix.line[visit.id] = None
            return set()
        staying = visit.keys if visit.step == "sent" else []
        keys = self._lined_up.pop(visit.id, [])
        moved = set(keys).difference(staying)
        for prefix in filter(None, map(known, moved)):
            prefix.line.pop(visit.id, None)
        if keys and staying:
            self._lined_up[visit.id] = staying
        if visit.step == "left":
            moved.update(visit.keys)
            for prefix in filter(None, map(known, visit.keys)):
                prefix.served, prefix.served_at = prefix.times_served(now) + 1, now
        return moved

    def visits_of(self, workers: Collection[str]) -> list[str]:
        """The unfinished ones."""
        return [id for id in self._lined_up if id.rpartition("-")[0] in workers]
