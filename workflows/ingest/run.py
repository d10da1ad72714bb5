"""A job from start to end: read its input, then fetch the answers while OUT is written."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

from ...schemas.events import wire
from ...schemas.planning.plan import Plan
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.settings.policy import Policy
from ...transport.tasks import end
from ..disk.usage import measure
from ..running.config import choose_tenant
from ..running.parts import calling
from .asking import missing_requests, read_input, request_options
from .calls import count_calls
from .fetch import Fetcher
from .formats.blocks import Block
from .job import FailedRow, Job, Progress, beside, disk_errors
from .replaced import forget_replaced_vectors
from .shelf import Shelf
from .work import WorkFolder
from .writing import Awaited, Writer

# Each round of batches may take hours, so there must be few rounds.
_ECONOMY_IN_FLIGHT = 100_000


async def run_job(
    job: Job,
    *,
    settings: Settings,
    data_dir: Path,
    tenant: str | None = None,
    workload: str | None = None,
    priority: int = 4,
    tier: str | None = None,
    in_flight: int | None = None,
    max_errors: int = 0,
    fresh: bool = False,
    same_route: bool = False,
    on_progress: Callable[[Progress], None] = lambda _: None,
    on_failed_row: Callable[[FailedRow], None] = lambda _: None,
) -> Progress:
    """Run a job on the Carpool that is running, or else on one that is started for it.

    A row that fails is counted and listed, and the others go on. What stops them all raises
    SetupError or Refusal. After that, a cancellation, or more than `max_errors` failed rows, the
    answers so far stay in the work folder, and the same job resumes from them.

    `fresh` asks again for what a finished run or the cache has answered.
    `same_route` refuses a running Carpool unless it has just the one route in `settings`.
    `on_failed_row` is called in the thread that writes OUT.
    """
    began, progress = time.monotonic(), Progress()
    summary, tenant = progress.summary, choose_tenant(settings, tenant)
    summary.notices, stopped = job.notices, threading.Event()
    with disk_errors(job.out):
        async with AsyncExitStack() as stack:
            work = WorkFolder(beside(job.out, "work"), fresh=fresh)
            stack.callback(_close, work, progress)
            blocks = stack.enter_context(closing(Shelf[Block](work.folder)))
            awaited = stack.enter_context(closing(Shelf[Awaited](work.folder)))
            on_progress(progress)
            # A broker takes seconds to start, which is time enough to read most files.
            reading = await stack.enter_async_context(
                in_thread(lambda: read_input(job, blocks, summary, stopped), stopped)
            )
            caller = await stack.enter_async_context(calling(settings, data_dir, tenant))
            if same_route:
                check_routes(settings, caller.planner.policy)
            options = request_options(
                caller.planner,
                tenant=tenant,
                workload=workload,
                priority=priority,
                tier=tier,
                fresh=fresh,
            )
            await asyncio.shield(reading)
            await forget_replaced_vectors(job, blocks, caller=caller, options=options, work=work)
            writer = Writer(
                job=job,
                work=work,
                awaited=awaited,
                block_count=len(blocks),
                progress=progress,
                stopped=stopped,
                on_failed_row=on_failed_row,
            )
            stack.callback(writer.settle)
            writing = await stack.enter_async_context(in_thread(writer.write, stopped))

            def requests() -> Iterator[list[tuple[str, Plan]]]:
                for block, missing in missing_requests(
                    job,
                    blocks,
                    planner=caller.planner,
                    cluster=caller.control.cluster,
                    options=options,
                    work=work,
                    summary=summary,
                ):
                    awaited.append(block)
                    yield missing

            fetcher = Fetcher(
                caller=caller,
                tenant=tenant,
                work=work,
                fatal_codes=job.fatal_codes,
                progress=progress,
                on_progress=on_progress,
            )
            since = time.time()
            is_economy = caller.planner.resolve_options(wire.write_options(options)).economy
            in_flight = in_flight or (_ECONOMY_IN_FLIGHT if is_economy else job.in_flight)
            fetching = asyncio.create_task(fetcher.run(requests(), in_flight))
            stack.push_async_callback(end, fetching)
            await asyncio.wait([fetching, writing], return_when=asyncio.FIRST_COMPLETED)
            if writing.done():
                writing.result()  # Nothing more is paid for if OUT cannot be written.
            await fetching
            progress.writing = True
            on_progress(progress)
            if summary.sent:
                inputs = summary.sent + summary.cached
                calls = count_calls(
                    caller.connection, caller=work.caller, since=since, inputs=inputs
                )
                summary.calls = max(summary.calls, await calls)
            await asyncio.shield(writing)
            progress.succeeded = bool(summary.out) and summary.failed <= max_errors
    summary.held = measure(settings, data_dir)
    summary.seconds = round(time.monotonic() - began, 1)
    return progress


def _close(work: WorkFolder, progress: Progress) -> None:
    progress.kept_folder = work.folder if work.close(finished=progress.succeeded) else None


@asynccontextmanager
async def in_thread(
    work: Callable[[], None], stopped: threading.Event
) -> AsyncGenerator[asyncio.Future[None]]:
    """On leaving, this sets `stopped` and waits, since the thread uses files that then close."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        yield future
    finally:
        stopped.set()
        await asyncio.gather(future, return_exceptions=True)


def check_routes(settings: Settings, running: Policy) -> None:
    (wanted,) = settings.policy().routes.values()
    if {each.identity for each in running.routes.values()} != {wanted.identity}:
        raise SetupError(
            "The Carpool that is running has other routes. Leave out --upstream to use it, or "
            "give this command a --data-dir of its own."
        )
