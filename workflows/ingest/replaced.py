"""Noticing that a model was replaced between an interrupted run and the run that resumes it."""

from __future__ import annotations

import asyncio
import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...client.caller import Caller, new_id
from ...schemas.planning.embeddings import vector_of
from ...schemas.planning.inputs import on_its_own
from ...schemas.planning.plan import Lane, Plan
from ...streams.core.state.model_checks import is_alike
from .formats.blocks import Block
from .job import Job
from .work import ANSWERED, WorkFolder


@dataclass(slots=True)
class _Held:
    """One model's vectors in the work folder. The oldest vouches for the others."""

    plan: Plan  # The oldest's, as is its entry.
    entry: np.void
    slots: array[int] = field(default_factory=lambda: array("q"))


async def forget_replaced_vectors(
    job: Job, blocks: Iterable[Block], *, caller: Caller, options: dict[str, Any], work: WorkFolder
) -> None:
    """Workers check a model before they serve its old vectors, but never see the work folder's.

    So this asks for each model's oldest again, and compares.
    """
    by_lane: dict[Lane, _Held] = {}
    for block in blocks if work.is_resumed else ():
        planned = job.plan(block, caller.planner, options)
        entries = work.entries(slots := work.slots_of(planned.keys))
        for index in map(int, np.flatnonzero(entries["state"] == ANSWERED)):
            plan, entry = planned.plans[index], entries[index]
            if plan.batch_key and plan.kept:
                held = by_lane.get(plan.lane) or by_lane.setdefault(plan.lane, _Held(plan, entry))
                if entry["at"] < held.entry["at"]:
                    held.plan, held.entry = plan, entry
                held.slots.append(slots[index])
        await asyncio.sleep(0)
    for lane, held in by_lane.items():
        is_due = held.entry["at"] < time.time() - held.plan.trust_s
        if is_due and await _has_changed(caller, held.plan, work.reply(held.entry).body):
            job.notices.append(f"The model has changed, so {lane.model} embeds each text again.")
            work.forget(held.slots, at_once=True)


async def _has_changed(caller: Caller, plan: Plan, old: bytes) -> bool:
    alone = caller.planner.plan(plan.resolved.raw, on_its_own(plan))
    replies = await caller.call_inputs(alone, new_id())
    # If that fails, so will whatever rows are left to ask for.
    return isinstance(replies, list) and not is_alike(old, vector_of(replies[0]).packed)
