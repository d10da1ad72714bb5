"""From a job's blocks to the requests that still need an answer."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...schemas.events import wire
from ...schemas.planning.plan import Lane, Plan
from ...schemas.planning.planner import Planner
from ...schemas.stored.control import Cluster
from .formats.blocks import Block
from .job import Job, Summary
from .shelf import Shelf
from .work import WorkFolder
from .writing import Awaited


def read_input(job: Job, blocks: Shelf[Block], summary: Summary, stopped: threading.Event) -> None:
    """All of it, so that nothing is paid for if a later file is wrong. It blocks."""
    for block in job.read():
        if stopped.is_set():
            raise InterruptedError
        blocks.append(block)
        summary.rows += len(block.lines)


def request_options(
    planner: Planner,
    *,
    tenant: str,
    workload: str | None,
    priority: int,
    fresh: bool,
    tier: str | None = None,
) -> dict[str, Any]:
    """Those of every row's requests."""
    options = {
        "priority": priority,
        **({} if workload is None else {"workload": workload}),
        **({} if tier is None else {"tier": tier}),
        **({"refresh": True} if fresh else {}),
        "tenant": tenant,
        # A file can wait its turn under a quota, but should say so if its provider is down.
        "timeout_s": planner.policy.job_timeout_s,
        "wait_for_route": False,
    }
    # A wrong tenant or workload is no row's fault, so it is refused here.
    planner.resolve_options(wire.write_options(options))
    return options


def missing_requests(
    job: Job,
    blocks: Shelf[Block],
    *,
    planner: Planner,
    cluster: Cluster,
    options: dict[str, Any],
    work: WorkFolder,
    summary: Summary,
) -> Iterator[tuple[Awaited, list[tuple[str, Plan]]]]:
    """Each block, with the keys and plans that neither an earlier row nor an earlier run had."""
    for block in blocks:
        planned = job.plan(block, planner, options)
        keys, plans = planned.keys, planned.plans
        purged_at = [_purged_at(cluster, each.lane) for each in plans] if cluster.purges else 0
        wanted = work.want(keys, purged_at=purged_at, lasting=planned.lasting)
        missing = np.flatnonzero(wanted.missing).tolist()
        summary.inputs += len(keys)
        summary.distinct += (distinct := int(wanted.first.sum()))
        summary.resumed += distinct - len(missing)
        block.needed = []  # Writing does not use them.
        awaited = Awaited(block, wanted.slots, planned.counts, planned.notes)
        yield awaited, [(keys[index], plans[index]) for index in missing]


def _purged_at(cluster: Cluster, lane: Lane) -> float:
    named = (each for each in cluster.purges.values() if each.names(lane.tenant, lane.model))
    return max((each.at for each in named), default=0)
