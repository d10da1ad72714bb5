"""What Carpool has already paid for, read from its topics without a worker."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Self

import numpy as np

from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner, planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.answer import Answer
from ...schemas.stored.blocks import Block
from ...schemas.stored.control import Cluster
from ...schemas.stored.results import Result, read_result
from ...transport.connection import Connection, Unreachable
from ...transport.reader import Reader
from ...transport.scanning import runs_of
from ...transport.session import read_cluster
from ..disk.folder import may_have_topics
from ..running.parts import kafka
from ..running.upstreams import NO_PROVIDER
from .numbering import DIGEST, digests_of, search


class Store:
    """Starting a worker would resume unfinished work, which could make paid calls."""

    def __init__(self, planner: Planner, cluster: Cluster) -> None:
        self.planner, self.cluster = planner, cluster
        self._keys = np.zeros(0, DIGEST)  # Sorted.

    @classmethod
    async def load(cls, settings: Settings, data_dir: Path, tenant: str) -> Self:
        store = cls(Planner(settings.policy()), Cluster())
        is_served = False
        if may_have_topics(settings.kafka, data_dir):
            async with kafka(settings, data_dir) as parts:
                try:
                    store.cluster = await read_cluster(parts.connection)
                except Unreachable:
                    raise
                except SetupError:  # The topics do not exist yet.
                    pass
                if is_served := not parts.embedded and bool(store.cluster.workers(time.time())):
                    store.planner = planner_for(store.cluster.policy)
                if store.cluster.policy:
                    await store._read_keys(parts.connection, tenant)
        if not is_served and not settings.routes:
            raise SetupError(NO_PROVIDER)
        return store

    async def _read_keys(self, connection: Connection, tenant: str) -> None:
        found, now = [self._keys], time.time()
        async with Reader(connection) as reader:
            async for run in runs_of(reader, connection.topics.kept):
                results = (read_result(record.value or b"") for record in run)
                found.append(
                    digests_of(key for each in results for key in self._usable(each, tenant, now))
                )
        self._keys = np.unique(np.concatenate(found))

    def _usable(self, result: Result, tenant: str, now: float) -> list[str]:
        """The keys under which a stored result would be served."""
        answer = result.common if isinstance(result, Block) else result
        if not isinstance(answer, Answer) or answer.tenant != tenant or self.cluster.purged(answer):
            return []
        if not answer.reusable or now >= answer.until:
            return []
        return result.fingerprints if isinstance(result, Block) else [answer.key]

    def lacking(self, plans: list[Plan]) -> list[Plan]:
        if not len(self._keys):
            return plans
        _, held = search(self._keys, digests_of(plan.fingerprint for plan in plans))
        return [plan for plan, has in zip(plans, held, strict=True) if not (has and plan.ttl_s)]
