"""Sharing out a count that the cluster must never exceed: calls at once, or calls left today."""

from __future__ import annotations

import math
from collections.abc import Mapping
from zlib import crc32


class Claim:
    """This worker's hold on part of the count.

    A worker publishes a claim, and uses it only once it has read it back from the log and the
    others' claims leave room. Everyone reads the log in the same order, so no two take one slot.
    """

    def __init__(self) -> None:
        self.published = 0
        self._echoed = 0  # The part of that which has been read back.
        self.granted = 0  # The part of that which may be used.

    def publish(self, claim: int) -> int:
        """Note a claim that is being sent. A smaller one takes effect at once."""
        self.published = claim
        self._echoed = min(self._echoed, claim)
        self.granted = min(self.granted, claim)
        return claim

    def settle(self, unclaimed: int, echo: bool) -> None:
        """Take what the others have left `unclaimed`. `echo`: our latest claim was read back."""
        if echo:
            self._echoed = self.published
        self.granted = min(self._echoed, max(self.granted, unclaimed))

    def spend(self) -> None:
        """Use up one for good."""
        self.published -= 1
        self._echoed -= 1
        self.granted -= 1


def fair_share(
    capacity: int, demands: Mapping[str, int], worker: str, workers: int, now: float
) -> int:
    """Max-min fairness. The odd slot goes to another worker each second.

    What nobody wants is shared out as well, so that the next call need not wait for a claim.
    """
    spare = capacity - sum(demands.values())
    if spare >= 0:
        return demands[worker] + spare // workers

    def smallest_first(name: str) -> tuple[int, int]:
        tie_break = crc32(f"{name}{now:.0f}".encode()) % 997
        return min(demands[name], capacity), tie_break

    order = sorted(demands, key=smallest_first)
    for rank, name in enumerate(order):
        share = min(demands[name], math.ceil(max(0, capacity) / (len(order) - rank)))
        if name == worker:
            return share
        capacity -= share
    return 0
