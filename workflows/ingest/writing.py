"""Writing OUT and the list of failed rows, in a thread, as the answers come in."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...schemas.events import wire
from ...transport.draft import Draft
from .answered import Answered
from .formats.blocks import Block
from .job import FailedRow, Job, Progress, beside
from .numbering import Numbers
from .shelf import Shelf
from .work import EMPTY, WorkFolder

_POLL_S = 0.02


class Awaited(NamedTuple):
    """A block whose requests are on their way."""

    block: Block
    slots: Numbers
    counts: list[int]
    notes: list[Any]


class Writer:
    def __init__(
        self,
        *,
        job: Job,
        work: WorkFolder,
        awaited: Shelf[Awaited],
        block_count: int,
        progress: Progress,
        stopped: threading.Event,
        on_failed_row: Callable[[FailedRow], None],
    ) -> None:
        """`awaited` grows to `block_count` meanwhile. `stopped` ends it at the next block."""
        self._job, self._work, self._progress = job, work, progress
        self._awaited, self._block_count = awaited, block_count
        self._stopped, self._on_failed_row = stopped, on_failed_row
        self._tokens_used = 0
        self._rejected: list[int] = []
        self._passing: list[int] = []

    def write(self) -> None:
        job, summary = self._job, self._progress.summary
        failures_file = beside(job.out, "errors")
        with Draft(job.out) as out, Draft(failures_file) as failures:
            job.write(out.file, self._blocks(out, failures))
            # The list comes first and goes last, so OUT never lacks rows with nothing to say so.
            if summary.failed:
                failures.publish()
                self._progress.failures_file = failures_file
            if summary.failed < summary.rows or job.keeps_failures:
                out.publish()
                summary.out = str(job.out)
            if not summary.failed:
                failures_file.unlink(missing_ok=True)

    def settle(self) -> None:
        """Once both fetching and writing have ended."""
        summary = self._progress.summary
        summary.tokens_saved = max(0, self._tokens_used - summary.tokens)
        self._work.forget(self._rejected, at_once=True)
        self._work.forget(self._passing, at_once=False)

    def _blocks(self, out: Draft, failures: Draft) -> Iterator[Answered]:
        for index in range(self._block_count):
            self._wait(lambda index=index: index < len(self._awaited), out)
            block, slots, counts, notes = self._awaited[index]
            self._wait(lambda s=slots: EMPTY not in self._work.entries(s)["state"], out)
            answered = Answered(
                block=block, slots=slots, counts=counts, notes=notes, work=self._work
            )
            yield answered
            self._tokens_used += answered.tokens_used()
            self._rejected += answered.rejected
            self._passing += answered.passing
            self._report(answered, failures)
        self._wait(lambda: True, out)

    def _wait(self, is_ready: Callable[[], bool], out: Draft) -> None:
        if not is_ready():
            os.fsync(out.file.fileno())  # With time to spare, so that the last sync is short.
        while not self._stopped.is_set():
            if is_ready():
                return
            self._stopped.wait(_POLL_S)
        raise InterruptedError

    def _report(self, answered: Answered, failures: Draft) -> None:
        block = answered.block
        for place, why in sorted(answered.failures.items()):
            row = FailedRow(block.file, block.lines[place], block.ids[place], why.message)
            self._progress.summary.failed += 1
            self._on_failed_row(row)
            entry = {"file": row.file} if len(self._job.files) > 1 else {}
            listed = entry | {"line": row.line, "id": row.id, "error": row.why}
            failures.file.write(wire.encode(listed) + b"\n")
