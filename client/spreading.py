"""Choosing partitions for requests that share nothing, and so may go to any."""

from __future__ import annotations

import random

# More at once would leave other workers idle in a burst.
_MAX_TOGETHER = 16


class Spreader:
    """Partitions take turns. Requests that go out together stay together, since Kafka charges by
    the batch, both for them and for their answers."""

    def __init__(self) -> None:
        self._turn = random.getrandbits(16)
        self._round = self._together = 0

    def partition(self, *, outbox_round: int, partitions: int) -> int:
        if outbox_round != self._round or self._together >= _MAX_TOGETHER:
            self._turn, self._round, self._together = self._turn + 1, outbox_round, 0
        self._together += 1
        return self._turn % partitions
