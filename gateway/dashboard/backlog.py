"""The requests that workers have parked in Kafka."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...schemas.stored.control import Report


class Parked(NamedTuple):
    route: str
    tenant: str
    model: str
    requests: int


def parked_by(worker: Report) -> Iterator[Parked]:
    for name, count in worker.backlog.items():
        route, tenant, _priority, model = name.split(" ", 3)  # As `Lane.name` writes it.
        yield Parked(route=route, tenant=tenant, model=model, requests=count)
