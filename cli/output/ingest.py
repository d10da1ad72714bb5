"""What `embed`, `map` and `batch` print. Only the summary goes to standard output."""

from __future__ import annotations

import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager

import typer

from ...schemas.events import wire
from ...workflows.disk.usage import size_of
from ...workflows.ingest import Estimate, FailedRow, Progress
from ...workflows.text import printable, sized
from .terminal import dollars, note

_LISTED = 50
_ERASE = "\r\x1b[K"


class Display:
    """Shows one run of a file. Pass its `on_` methods to `run_job`."""

    def __init__(self) -> None:
        self._progress, self._notices_said = Progress(), 0
        self._terminal = sys.stderr.isatty()

    def on_progress(self, progress: Progress) -> None:
        self._progress = progress
        for notice in progress.summary.notices[self._notices_said :]:
            self._notices_said += 1
            self._say(notice)

    def on_failed_row(self, row: FailedRow) -> None:
        if self._progress.summary.failed <= _LISTED:
            self._say(f"{row.file}: line {row.line}: {row.why}")

    @contextmanager
    def showing(self) -> Generator[None]:
        """On a terminal, one line that changes. In a log, a line now and then."""
        done = threading.Event()

        def show() -> None:
            while not done.wait(0.25 if self._terminal else 10):
                self._say(self._state(), "" if self._terminal else "\n")

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._say("", "")
            self._say_how_to_resume()

    def _state(self) -> str:
        now = self._progress.summary
        if self._progress.writing:
            return f"Writing {now.rows:,} rows"
        if not now.rows:
            return "Starting"
        answered = now.resumed + now.cached + now.sent
        return f"{now.rows:,} rows read, {answered:,} of {now.distinct:,} inputs answered"

    def _say(self, text: str, end: str = "\n") -> None:
        # A provider's message may quote a row, and a row may hold terminal codes.
        sys.stderr.write(f"{_ERASE if self._terminal else ''}{printable(text)}{end}")
        sys.stderr.flush()

    def _say_how_to_resume(self) -> None:
        folder = self._progress.kept_folder
        if folder and not self._progress.succeeded:
            first = "Mend the rows that failed, and run" if self._progress.failures_file else "Run"
            self._say(f"Progress is kept in {folder}. {first} the command again to resume.")

    def print_summary(self, *, as_json: bool) -> None:
        done, failures_file = self._progress.summary, self._progress.failures_file
        route = self._progress.route_without_store
        if failures_file:
            self._say(f"{done.failed:,} of {done.rows:,} rows failed; {failures_file} lists them.")
        if as_json:
            return typer.echo(wire.encode(done))
        wrote = f"Wrote {done.out} in {done.seconds} s" if done.out else "Nothing was written"
        lines = [
            wrote,
            f"  Rows             {done.rows:,} ({done.failed:,} failed)",
            f"  Distinct inputs  {done.distinct:,} of {done.inputs:,} "
            f"({done.sent:,} sent, {done.cached:,} cached, {done.resumed:,} from the last run)",
            f"  Provider calls   {done.calls:,}",
            f"  Tokens           {done.tokens:,} billed, {done.tokens_saved:,} saved",
            f"  Held             {done.held}",
        ]
        if self._progress.succeeded and (folder := self._progress.kept_folder):
            size = sized(size_of(folder))
            lines.append(f"                   {size} in {folder}, so that the next run pays less")
        if route:
            lines.append(
                f"To pay only for changed rows next time, set routes.{route}.embedding_ttl_s."
            )
        typer.echo("\n".join(lines))


def print_estimate(estimate: Estimate, *, as_json: bool) -> None:
    for notice in estimate.notices:
        note(notice)
    if as_json:
        return typer.echo(wire.encode(estimate))
    output = f" in, and up to {estimate.output_tokens:,} out" if estimate.output_tokens else ""
    if estimate.usd is None:
        cost = f"Unknown. Add {printable(', '.join(estimate.unpriced))} to [prices]"
    else:
        cost = f"{'Up to about' if output else 'About'} {dollars(estimate.usd)}"
    lines = [
        "A dry run: nothing was sent or written",
        f"  Rows              {estimate.rows:,} ({estimate.failed:,} would fail)",
        f"  Distinct inputs   {estimate.distinct:,} of {estimate.inputs:,}",
        f"  Already paid for  {estimate.paid_for:,}",
        f"  To send           {estimate.to_send:,}",
        f"  Tokens            About {estimate.tokens:,}{output}",
        f"  Cost              {cost}",
    ]
    typer.echo("\n".join(lines))
