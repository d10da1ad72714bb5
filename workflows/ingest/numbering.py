"""Giving each distinct name a number, many at a time and in a few bytes for each."""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

Digests = NDArray[np.bytes_]
Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]
DIGEST = np.dtype("S16")


def digests_of(names: Iterable[str]) -> Digests:
    each = [blake2b(name.encode(), digest_size=DIGEST.itemsize).digest() for name in names]
    return np.frombuffer(b"".join(each), DIGEST)


def search(known: Digests, wanted: Digests) -> tuple[Numbers, Mask]:
    """Each one's place in `known`, which is sorted and not empty, and whether it is there."""
    nearest = np.searchsorted(known, wanted).clip(max=len(known) - 1)
    return nearest, known[nearest] == wanted


class Numbering:
    """Sorted runs, which are merged as they grow. A dict would take eight times the memory."""

    def __init__(self) -> None:
        self.count = 0
        self._runs: list[tuple[Digests, Numbers]] = []

    def number(self, digests: Digests) -> tuple[Numbers, Mask]:
        """Each one's number, and whether this is its very first appearance."""
        distinct, firsts, places = np.unique(digests, return_index=True, return_inverse=True)
        numbers = np.full(len(distinct), -1, np.int64)
        for known, theirs in self._runs:
            nearest, found = search(known, distinct)
            numbers[found] = theirs[nearest[found]]
        new = np.flatnonzero(numbers < 0)
        numbers[new] = np.arange(self.count, self.count + len(new))
        self.count += len(new)
        if len(new):
            self._add_run(distinct[new], numbers[new])
        is_first = np.zeros(len(digests), np.bool_)
        is_first[firsts[new]] = True
        return numbers[places], is_first

    def _add_run(self, digests: Digests, numbers: Numbers) -> None:
        while self._runs and len(self._runs[-1][0]) < 4 * len(digests):
            known, theirs = self._runs.pop()
            places = np.searchsorted(known, digests)
            digests, numbers = np.insert(known, places, digests), np.insert(theirs, places, numbers)
        self._runs.append((digests, numbers))
