"""A file from start to end: fetch every answer, then write OUT in one piece."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ...client.caller import Caller
from ...schemas.errors import Fault, fault
from ...schemas.events import wire
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...transport.draft import Draft
from ..running.config import choose_tenant
from ..running.parts import calling
from .fetch import Fetcher
from .job import FinishedRow, Job, Progress, beside, disk_errors
from .work import Row, StoredReply, WorkFolder

_read_fault = msgspec.json.Decoder(Fault).decode


async def run_job(
    job: Job,
    *,
    settings: Settings,
    data_dir: Path,
    tenant: str | None = None,
    workload: str | None = None,
    priority: int = 4,
    in_flight: int | None = None,
    same_route: bool = False,
    on_progress: Callable[[Progress], None] = lambda _: None,
    on_failed_row: Callable[[int, str], None] = lambda line, why: None,
) -> Progress:
    """Run a job on the Carpool that is running, or else on one that is started for it.

    A row that fails is counted and listed, and the others go on. What stops them all raises
    SetupError or Refusal. After that, or a cancellation, the answers so far stay in the work
    folder, and the same job resumes from them.

    `same_route` refuses a running Carpool unless it has just the one route in `settings`.
    `on_failed_row` gets a line number and a reason, in the thread that writes OUT.
    """
    began, progress = time.monotonic(), Progress()
    summary, tenant = progress.summary, choose_tenant(settings, tenant)
    with disk_errors(job.out):
        work = WorkFolder(beside(job.out, "work"))
        try:
            on_progress(progress)
            async with calling(settings, data_dir, tenant) as caller:
                if same_route:
                    _check_routes(settings, caller)
                options = _options(caller, tenant=tenant, workload=workload, priority=priority)
                fetcher = Fetcher(
                    caller=caller,
                    tenant=tenant,
                    work=work,
                    fatal_codes=job.fatal_codes,
                    progress=progress,
                    on_progress=on_progress,
                )
                await fetcher.run(
                    job.plan_rows(caller.planner, options, work.first_sight),
                    in_flight or job.in_flight,
                )
            progress.writing = True
            on_progress(progress)
            await _Writer(job=job, work=work, progress=progress, on_failed_row=on_failed_row).run()
        finally:
            keep = work.holds_anything() and (bool(summary.failed) or not summary.out)
            work.close(keep=keep)
            progress.kept_folder = work.folder if keep else None
    summary.seconds = round(time.monotonic() - began, 1)
    return progress


def _options(caller: Caller, *, tenant: str, workload: str | None, priority: int) -> dict[str, Any]:
    """Those of every row's requests."""
    options = {
        "priority": priority,
        **({} if workload is None else {"workload": workload}),
        "tenant": tenant,
        # A file can wait its turn under a quota, but should say so if its provider is down.
        "timeout_s": caller.planner.policy.job_timeout_s,
        "wait_for_route": False,
    }
    # A wrong tenant or workload is no row's fault, so it is refused here.
    caller.planner.resolve_options(wire.write_options(options))
    return options


def _check_routes(settings: Settings, caller: Caller) -> None:
    (wanted,) = settings.policy().routes.values()
    if {each.identity for each in caller.planner.policy.routes.values()} != {wanted.identity}:
        raise SetupError(
            "The Carpool that is running has other routes. Leave out --upstream to use it, or "
            "give this command a --data-dir of its own."
        )


class _Writer:
    """Writes OUT, and the list of failed rows beside it, from the work folder."""

    def __init__(
        self,
        *,
        job: Job,
        work: WorkFolder,
        progress: Progress,
        on_failed_row: Callable[[int, str], None],
    ) -> None:
        self._job, self._work, self._progress = job, work, progress
        self._on_failed_row = on_failed_row
        self._cancelled = threading.Event()

    async def run(self) -> None:
        """In a thread, since a large file takes minutes. Cancelling stops it at the next row."""
        writing = asyncio.get_running_loop().run_in_executor(None, self._write)
        try:
            await asyncio.shield(writing)
        finally:
            self._cancelled.set()
            # The work folder must stay open for as long as the thread reads it.
            await asyncio.gather(writing, return_exceptions=True)

    def _write(self) -> None:
        job, summary = self._job, self._progress.summary
        failures_file = beside(job.out, "errors")
        with Draft(job.out) as out, Draft(failures_file) as failures:
            job.write(out.file, self._rows(failures))
            summary.tokens_saved = max(0, summary.tokens_saved - summary.tokens)
            # The list comes first and goes last, so OUT never lacks rows with nothing to say so.
            if summary.failed:
                failures.publish()
                self._progress.failures_file = failures_file
            if summary.failed < summary.rows or job.keeps_failures:
                out.publish()
                summary.out = str(job.out)
            if not summary.failed:
                failures_file.unlink(missing_ok=True)

    def _rows(self, failures: Draft) -> Iterator[FinishedRow]:
        summary = self._progress.summary
        for row, answers in self._work.rows():
            if self._cancelled.is_set():
                raise InterruptedError
            failure = self._failure_of(row, answers)
            if failure:
                summary.failed += 1
                self._on_failed_row(row.line, failure.message)
                entry = {"line": row.line, "id": msgspec.Raw(row.id), "error": failure.message}
                failures.file.write(wire.encode(entry) + b"\n")
            else:
                summary.tokens_saved += sum(each.tokens for each in answers)
            yield FinishedRow(row=row, answers=answers, failure=failure)

    def _failure_of(self, row: Row, answers: list[StoredReply]) -> Fault | None:
        if not answers:
            return fault("invalid_request", row.note)
        for answer in answers:
            if answer.error:
                return _read_fault(answer.error)
        return self._job.check(row, answers)
