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
        self.published = self._echoed = self.granted = 0

    def publish(self, claim: int) -> int:
        self.published = claim
        self._echoed = min(self._echoed, claim)
        self.granted = min(self.granted, claim)
        return claim

    def settle(self, unclaimed: int, echo: bool) -> None:
        if echo:
            self._echoed = self.published
        self.granted = min(self._echoed, max(self.granted, unclaimed))

    def spend(self) -> None:
        self.published -= 1
        self._echoed -= 1
        self.granted -= 1


def fair_share(
    capacity: int, demands: Mapping[str, int], worker: str, workers: int, now: float
) -> int:
    """Max-min fairness. The odd slot goes to another worker each second.

    What nobody wants is shared out as well, so that the next call need not wait for a claim.
    """
    if (spare := capacity - sum(demands.values())) >= 0:
        return demands[worker] + spare // workers
    order = sorted(
        demands, key=lambda w: (min(demands[w], capacity), crc32(f"{w}{now:.0f}".encode()) % 997)
    )
    for rank, name in enumerate(order):
        share = min(demands[name], math.ceil(max(0, capacity) / (len(order) - rank)))
        if name == worker:
            return share
        capacity -= share
    return 0
