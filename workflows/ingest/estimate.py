"""A dry run: what a job would ask for, and about what that would cost."""

from __future__ import annotations

import asyncio
import tempfile
import threading
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from ...dispatch.money.spending import ASSUMED_OUTPUT_TOKENS
from ...schemas.bodies import fingerprint
from ...schemas.planning.plan import Plan
from ...schemas.settings.models import Settings
from ...schemas.settings.prices import Price
from ..pricing import Pricing
from ..running.config import choose_tenant
from .asking import missing_requests, read_input, request_options
from .formats.blocks import Block
from .job import Job, Summary, beside, disk_errors
from .run import check_routes, in_thread
from .shelf import Shelf
from .store import Store
from .work import WorkFolder


@dataclass(slots=True)
class Estimate:
    rows: int = 0
    failed: int = 0  # Rows that could not even be sent.
    inputs: int = 0
    distinct: int = 0  # Inputs. Each is paid for, or else to send.
    paid_for: int = 0
    to_send: int = 0
    tokens: int = 0  # Of the inputs to send, at four bytes each.
    output_tokens: int = 0  # What their requests allow, or else a guess.
    usd: float | None = 0  # None if a model has no price.
    unpriced: list[str] = field(default_factory=list[str])
    notices: list[str] = field(default_factory=list[str])

    def add(self, plan: Plan, price: Price | None) -> None:
        tokens, output_tokens = plan.tokens, 0
        if not plan.embeds:
            traits = plan.target.generation.traits(fingerprint.parse(plan.body))
            tokens -= traits.max_output_tokens
            output_tokens = traits.max_output_tokens or ASSUMED_OUTPUT_TOKENS
        self.to_send += 1
        self.tokens += tokens
        self.output_tokens += output_tokens
        if price is None and plan.lane.model not in self.unpriced:
            self.usd = None
            self.unpriced.append(plan.lane.model)
        if price and self.usd is not None:
            # Inputs to embed share their calls, so a price for each call would be far too much.
            self.usd += price.of(tokens, output_tokens) - (price.call if plan.batch_key else 0)


async def estimate_job(
    job: Job,
    *,
    settings: Settings,
    data_dir: Path,
    tenant: str | None = None,
    workload: str | None = None,
    fresh: bool = False,
    same_route: bool = False,
) -> Estimate:
    """Takes what `run_job` does. It starts no worker, sends no request and writes no OUT."""
    estimate, counted, stopped = Estimate(notices=job.notices), Summary(), threading.Event()
    tenant = choose_tenant(settings, tenant)
    with disk_errors(job.out):
        async with AsyncExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder = beside(job.out, "work")
            work = WorkFolder(folder if folder.exists() else scratch, fresh=fresh)
            stack.callback(work.abandon)
            blocks = stack.enter_context(closing(Shelf[Block](scratch)))
            reading = await stack.enter_async_context(
                in_thread(lambda: read_input(job, blocks, counted, stopped), stopped)
            )
            store = await Store.load(settings, data_dir, tenant)
            if same_route:
                check_routes(settings, store.planner.policy)
            options = request_options(
                store.planner, tenant=tenant, workload=workload, priority=0, fresh=fresh
            )
            await asyncio.shield(reading)
            pricing = Pricing(settings)
            for awaited, missing in missing_requests(
                job,
                blocks,
                planner=store.planner,
                cluster=store.cluster,
                options=options,
                work=work,
                summary=counted,
            ):
                estimate.failed += len(awaited.block.bad)
                plans = [plan for _, plan in missing]
                for plan in plans if fresh else store.lacking(plans):
                    estimate.add(plan, pricing.of(plan))
                await asyncio.sleep(0)
    estimate.rows, estimate.inputs = counted.rows, counted.inputs
    estimate.distinct, estimate.paid_for = counted.distinct, counted.distinct - estimate.to_send
    return estimate
