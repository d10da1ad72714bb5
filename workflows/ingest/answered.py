"""A block of rows once each of its requests has a reply."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from ...schemas.errors import Fault, fault
from .formats.blocks import Block
from .numbering import Numbers
from .work import FAILED, StoredReply, WorkFolder

_read_fault = msgspec.json.Decoder(Fault).decode


class Answered:
    """A row is named by its place in the block."""

    def __init__(
        self, *, block: Block, slots: Numbers, counts: list[int], notes: list[Any], work: WorkFolder
    ) -> None:
        self.block, self.notes, self.work = block, notes, work
        self.entries = work.entries(slots)  # One for each request.
        self.places = np.repeat(np.arange(len(counts)), counts)  # The row of each.
        self.failures = {n: fault("invalid_request", why) for n, why in block.bad.items()}
        self.rejected: list[int] = []  # Slots, as are these:
        self.passing: list[int] = []
        self._slots, self._bounds = slots, np.cumsum([0, *counts]).tolist()
        for index in np.flatnonzero(self.entries["state"] == FAILED).tolist():
            error = work.reply(self.entries[index]).error
            self.failures.setdefault(int(self.places[index]), _read_fault(error))

    def _requests_of(self, place: int) -> slice:
        return slice(self._bounds[place], self._bounds[place + 1])

    def replies(self, place: int) -> list[StoredReply]:
        return [self.work.reply(entry) for entry in self.entries[self._requests_of(place)]]

    def reject(self, place: int, why: Fault) -> None:
        """Fail a row whose answers will not do. The next run asks for them again."""
        self.failures[place] = why
        self.rejected += self._slots[self._requests_of(place)].tolist()

    def use_once(self, place: int) -> None:
        """The row's answers serve this run, but are not carried over to the next."""
        self.passing += self._slots[self._requests_of(place)].tolist()

    def tokens_used(self) -> int:
        """What the rows that succeeded would have cost if each had been asked for."""
        succeeded = np.isin(self.places, list(self.failures), invert=True)
        return int(self.entries["tokens"][succeeded].sum())
