"""The partitions that a worker holds, and those whose running calls it is still finishing."""

from __future__ import annotations

from collections.abc import Collection

from ..partition import Partition


class Holdings:
    def __init__(self) -> None:
        self.held: dict[int, Partition] = {}
        self._leaving: dict[Partition, float] = {}  # With the end of their leases.

    @property
    def owned(self) -> list[Partition]:
        """Those that are held, and have not failed."""
        return [each for each in self.held.values() if each.owned]

    def lease(self, until: float) -> None:
        """Journal that running calls are finished here until then. 0 takes that back."""
        for partition in self.owned:
            partition.leases.grant(until)

    def keep_only(self, numbers: Collection[int], *, lease_until: float, now: float) -> None:
        for number in [each for each in self.held if each not in numbers]:
            partition = self.held.pop(number)
            partition.disown(now)
            self._leaving[partition] = lease_until

    def drop_failed(self, *, lease_until: float, now: float) -> None:
        """So that they are taken over again."""
        self.keep_only([each.number for each in self.owned], lease_until=lease_until, now=now)

    def make_cold(self) -> None:
        for partition in self.held.values():
            partition.warm = False

    def own_leases(self) -> dict[str, float]:
        """By flight, how long this worker goes on with calls of partitions that it has left."""
        flights = (each for left in self._leaving for each in left.flights.by_key.values())
        return {each.id: each.lease_until for each in flights}

    def end_leases(self, now: float) -> None:
        for partition, until in list(self._leaving.items()):
            partition.leases.disown(now)  # Gives up those whose attempt has failed since.
            partition.flush_audit()
            if not partition.flights.by_key:
                del self._leaving[partition]
            elif now >= until:
                partition.leases.abort_calls()

    def flush_audit(self) -> None:
        for partition in (*self.held.values(), *self._leaving):
            partition.flush_audit()
