"""What is stored of calls that seek a discount: visits to prefixes, and unfinished batches."""

from __future__ import annotations

from typing import Literal, NamedTuple

import msgspec

# `returns` is `waits` for a call that has been counted before.
VisitStep = Literal["waits", "returns", "sent", "left"]
JOINING = ("waits", "returns")
BatchStep = Literal["uploading", "creating", "running", "collecting", "cleaning"]
KEY_BYTES = 16


class Visit(NamedTuple):
    """A step of one call with a long prompt, in a worker's `Report`. It holds no text."""

    id: str  # `<worker>-<number>`.
    step: VisitStep
    # The prefixes that it has, those that its attempt will cache, or those that it has cached.
    keys: list[str]


class BatchEntry(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A batch at a provider, in the journal of the partition whose calls it holds."""

    v: Literal[1]
    name: str  # Carpool's own, which is in the file's name and the batch's metadata.
    route: str
    identity: str  # Of that route's address.
    model: str
    tenant: str
    path: str
    began: float
    keys: bytes  # Of its calls, `KEY_BYTES` each. In hex, they are the ids of its rows.
    # Each is written before the step is taken. From `creating` on, the batch may exist.
    step: BatchStep = "uploading"
    file_id: str = ""
    batch_id: str = ""

    @property
    def size(self) -> int:
        return len(self.keys) // KEY_BYTES

    @property
    def row_ids(self) -> list[str]:
        return self.keys.hex(" ", KEY_BYTES).split()
