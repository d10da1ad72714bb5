"""Sending inputs to embed as columns: one record for many inputs of a partition."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..schemas.events import wire
from ..schemas.events.public import MAX_COLUMN_INPUTS
from ..schemas.events.topics import partition_of
from ..schemas.planning.inputs import body_of
from ..schemas.planning.plan import Inputs, Plan

# Past this a column takes no more inputs, so that it usually fits in one record.
_FULL_BYTES = 2**19


class OutgoingColumn(NamedTuple):
    partition: int
    indexes: list[int]  # Among the inputs that it was taken from.
    options: bytes
    body: bytes


def columns_of(
    plan: Plan, inputs: Inputs, indexes: Iterable[int], *, partitions: int, one_request: bool
) -> Iterator[OutgoingColumn]:
    """`one_request`: the plan is a caller's request, and not some rows of a file."""
    shape = plan.resolved.options.packed or plan.shape
    for partition, own in _grouped(inputs, indexes, partitions):
        column = {"places": own, "of": plan.inputs} if one_request else {}
        yield OutgoingColumn(
            partition=partition,
            indexes=own,
            options=wire.change_options(plan.resolved.raw, packed=shape, column=column),
            body=body_of(plan, inputs, own),
        )


def _grouped(
    inputs: Inputs, indexes: Iterable[int], partitions: int
) -> Iterator[tuple[int, list[int]]]:
    filling: dict[int, list[int]] = {}
    sizes = [0] * partitions
    for index in indexes:
        partition = partition_of(inputs.fingerprints[index], partitions)
        own = filling.setdefault(partition, [])
        own.append(index)
        sizes[partition] += len(inputs.values[index])
        if len(own) == MAX_COLUMN_INPUTS or sizes[partition] > _FULL_BYTES:
            sizes[partition] = 0
            yield partition, filling.pop(partition)
    yield from filling.items()
