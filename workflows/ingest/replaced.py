"""Noticing that a model was replaced between an interrupted run and the run that resumes it."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...client.caller import Caller, new_id
from ...schemas.planning.embeddings import vector_of
from ...schemas.planning.inputs import on_its_own
from ...streams.core.state.model_checks import is_alike
from .formats.blocks import Block
from .job import Job
from .work import ANSWERED, WorkFolder


async def forget_replaced_vectors(
    job: Job, blocks: Iterable[Block], *, caller: Caller, options: dict[str, Any], work: WorkFolder
) -> None:
    """Workers check a model before they serve its old vectors, but never see the work folder's.

    So this asks for one of those again, and compares.
    """
    for block in blocks if work.is_resumed else ():
        planned = job.plan(block, caller.planner, options)
        entries = work.find(planned.keys)
        for index in np.flatnonzero(entries["state"] == ANSWERED)[:1].tolist():
            plan, entry = planned.plans[int(index)], entries[int(index)]
            if plan.batch_key and plan.kept and entry["at"] < time.time() - plan.trust_s:
                alone = caller.planner.plan(plan.resolved.raw, on_its_own(plan))
                replies, old = await caller.call_inputs(alone, new_id()), work.reply(entry)
                # If that fails, so will whatever rows are left to ask for.
                if isinstance(replies, list) and not is_alike(
                    old.body, vector_of(replies[0]).packed
                ):
                    job.notices.append("The model has changed, so this run starts afresh.")
                    work.forget_model(old.model)
            return
