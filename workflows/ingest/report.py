"""What a file command tells its user. Only the summary goes to standard output."""

from __future__ import annotations

import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import typer

from ...schemas.events import wire
from ..text import printable
from .job import Summary

_LISTED = 50
_ERASE = "\r\x1b[K"


class Report:
    def __init__(self, file: Path, summary: Summary) -> None:
        self._file, self.summary = file, summary
        self._terminal = sys.stderr.isatty()
        self.writing = False
        self.listing: Path | None = None  # Of failed rows.
        self.forgetful = ""  # A route that does not keep vectors on disk.

    @contextmanager
    def progress(self) -> Generator[None]:
        """On a terminal, one line that changes. In a log, a line now and then."""
        done = threading.Event()

        def show() -> None:
            while not done.wait(0.25 if self._terminal else 10):
                self._say(self._state(), "" if self._terminal else "\n")

        (thread := threading.Thread(target=show, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._say("", "")

    def _state(self) -> str:
        now = self.summary
        if self.writing:
            return f"Writing {now.rows:,} rows"
        if not now.rows:
            return "Starting"
        answered = now.resumed + now.cached + now.sent
        return f"{now.rows:,} rows read, {answered:,} of {now.distinct:,} inputs answered"

    def _say(self, text: str, end: str = "\n") -> None:
        # A provider's message may quote a row, and a row may hold terminal codes.
        sys.stderr.write(f"{_ERASE if self._terminal else ''}{printable(text)}{end}")
        sys.stderr.flush()

    def failed(self, line: int, why: str) -> None:
        self.summary.failed += 1
        if self.summary.failed <= _LISTED:
            self._say(f"{self._file}: line {line}: {why}")

    def resumable(self, work: Path) -> None:
        first = "Mend the rows that failed, and run" if self.listing else "Run"
        self._say(f"Progress is kept in {work}. {first} the command again to resume.")

    def finish(self, as_json: bool) -> None:
        done = self.summary
        if self.listing:
            self._say(f"{done.failed:,} of {done.rows:,} rows failed; {self.listing} lists them.")
        if as_json:
            return typer.echo(wire.encode(done))
        wrote = f"Wrote {done.out} in {done.seconds} s" if done.out else "Nothing was written"
        lines = [
            wrote,
            f"  Rows             {done.rows:,} ({done.failed:,} failed)",
            f"  Distinct inputs  {done.distinct:,} of {done.inputs:,} "
            f"({done.sent:,} sent, {done.cached:,} cached, {done.resumed:,} resumed)",
            f"  Provider calls   {done.calls:,}",
            f"  Tokens           {done.tokens:,} billed, {done.tokens_saved:,} saved",
        ]
        if self.forgetful:
            lines.append(
                f"To pay only for changed rows next time, set routes.{self.forgetful}"
                ".embedding_ttl_s."
            )
        typer.echo("\n".join(lines))
