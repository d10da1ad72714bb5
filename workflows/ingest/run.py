"""A file from start to end: fetch the answers, write OUT in one piece, and report."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import typer

from ...cli import process
from ...client.caller import Caller
from ...schemas.errors import Fault, fault
from ...schemas.events import wire
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ..running.config import choose_tenant, data_folder, load_settings
from ..running.parts import calling
from .fetch import Fetcher
from .job import Finished, Job, Summary
from .report import Report
from .work import Work

_read_fault = msgspec.json.Decoder(Fault).decode


def run(
    job: Job,
    options: dict[str, Any],
    in_flight: int,
    tenant: str | None,
    config: Path | None,
    upstream: str | None,
    data_dir: Path | None,
    as_json: bool,
) -> None:
    began, summary = time.monotonic(), Summary()
    with process.plain_errors(), _disk_errors(job.out):
        settings = load_settings(config, upstream)
        options = options | {"tenant": choose_tenant(settings, tenant)}
        _check_paths(job)
        job.open()
        work, report = Work(_beside(job.out, "work")), Report(job.file, summary)

        async def fetch() -> None:
            async with calling(settings, data_folder(data_dir), options["tenant"]) as caller:
                if upstream:
                    _check_upstream(settings, caller)
                await _fetch(caller, job, work, report, options, in_flight)

        try:
            with report.progress():
                process.run(fetch())
                report.writing = True
                _write(job, work, report)
        finally:
            keep = work.holds_anything() and (bool(summary.failed) or not summary.out)
            work.close(keep)
            if keep:
                report.resumable(work.folder)
    summary.seconds = round(time.monotonic() - began, 1)
    report.finish(as_json)
    raise typer.Exit(1 if summary.failed else 0)


async def _fetch(
    caller: Caller, job: Job, work: Work, report: Report, options: dict[str, Any], in_flight: int
) -> None:
    planner, tenant = caller.planner, options["tenant"]
    # A file can wait its turn under a quota, but should say so if its provider is down.
    options = options | {"timeout_s": planner.policy.job_timeout_s, "wait_for_route": False}
    planner.resolve_options(
        wire.write_options(options)
    )  # A wrong tenant or workload is no row's fault.
    rows = job.ask(planner, options, work.first_sight)
    fetcher = Fetcher(
        caller=caller, tenant=tenant, work=work, summary=report.summary, stoppers=job.stoppers
    )
    await fetcher.run(rows, in_flight)
    report.forgetful = fetcher.forgetful


def _check_paths(job: Job) -> None:
    out = job.out
    if not out.parent.is_dir():
        raise SetupError(f"--out: the folder {out.parent} does not exist")
    if out.exists() and not out.is_file():
        raise SetupError(f"--out must name an ordinary file, and {out} is not one")
    for path in (out, *(_beside(out, ending) for ending in ("errors", "part", "work"))):
        if path.exists() and job.file.exists() and path.samefile(job.file):
            raise SetupError(f"--out would write over {job.file}")


def _check_upstream(settings: Settings, caller: Caller) -> None:
    (wanted,) = settings.policy().routes.values()
    if {each.identity for each in caller.planner.policy.routes.values()} != {wanted.identity}:
        raise SetupError(
            "The Carpool that is running has other routes. Leave out --upstream to use it, or "
            "give this command a --data-dir of its own."
        )


def _write(job: Job, work: Work, report: Report) -> None:
    summary, listing = report.summary, _beside(job.out, "errors")
    with ExitStack() as stack:
        out = stack.enter_context(_Draft(job.out))
        errors = stack.enter_context(_Draft(listing))

        def finished() -> Iterator[Finished]:
            for row, answers in work.rows():
                failure = next((_read_fault(each.error) for each in answers if each.error), None)
                if not answers:
                    failure = fault("invalid_request", row.note)
                if failure:
                    report.failed(row.line, failure.message)
                    entry = {"line": row.line, "id": msgspec.Raw(row.id), "error": failure.message}
                    errors.file.write(wire.encode(entry) + b"\n")
                else:
                    summary.tokens_saved += sum(each.tokens for each in answers)
                yield Finished(row, answers, failure)

        job.write(out.file, finished())
        summary.tokens_saved = max(0, summary.tokens_saved - summary.tokens)
        # The list comes first and goes last, so OUT never lacks rows with nothing to say so.
        if summary.failed:
            errors.publish()
            report.listing = listing
        if summary.failed < summary.rows or job.keeps_failures:
            out.publish()
            summary.out = str(job.out)
        if not summary.failed:
            listing.unlink(missing_ok=True)


class _Draft:
    """A file that takes its name only once it is whole and on disk."""

    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, _beside(path, "part")

    def __enter__(self) -> _Draft:
        self.file: BinaryIO = self._draft.open("wb")
        return self

    def __exit__(self, *_: object) -> None:
        self._draft.unlink(missing_ok=True)
        self.file.close()

    def publish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self._draft.replace(self._path)


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(f"{path.name}.{ending}")


@contextmanager
def _disk_errors(out: Path) -> Generator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        raise SetupError(f"Cannot write {out} or its work folder: {error}") from None
