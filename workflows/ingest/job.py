"""What `embed` and `batch` each supply, and the numbers that both report."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from ...schemas.errors import Fault
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ...schemas.settings.environment import SetupError
from .formats.lines import BadRow
from .work import Row, StoredReply


class PlannedRow(NamedTuple):
    """A row, and the requests that answer it."""

    line: int
    id: object
    plans: list[Plan]
    note: str = ""


class FinishedRow(NamedTuple):
    row: Row
    answers: list[StoredReply]
    failure: Fault | None


class Job(Protocol):
    """One run of one file. Making one raises SetupError for whatever is already plainly wrong."""

    file: Path
    out: Path
    # Errors that mean the same for every row, besides those that always do.
    fatal_codes: tuple[str, ...]
    in_flight: int  # The most inputs that wait for an answer at once, unless the run says.
    keeps_failures: bool  # Failed rows are in OUT. Otherwise they are listed beside it.

    def plan_rows(
        self, planner: Planner, options: dict[str, Any], is_new: Callable[[str], bool]
    ) -> Iterator[PlannedRow | BadRow]:
        """Read the file, once. `is_new` says whether this run has not yet seen a name."""
        ...

    def check(self, row: Row, answers: list[StoredReply]) -> Fault | None:
        """Why a row fails even though each of its requests was answered."""

    def write(self, file: BinaryIO, rows: Iterator[FinishedRow]) -> None:
        """Write OUT. It must take every row, and it runs in a thread of its own."""


@dataclass(slots=True)
class Summary:
    rows: int = 0
    failed: int = 0  # Rows.
    inputs: int = 0
    distinct: int = 0  # Inputs. Each is resumed, cached or sent.
    resumed: int = 0
    cached: int = 0  # Or shared with another caller.
    sent: int = 0
    calls: int = 0  # Those that answered.
    tokens: int = 0  # Billed in this run.
    tokens_saved: int = 0
    seconds: float = 0
    out: str | None = None


@dataclass(slots=True)
class Progress:
    """How a run stands. It is one object, which changes as the run goes on."""

    summary: Summary = field(default_factory=Summary)
    writing: bool = False  # Every row has its answers, and OUT is being written.
    failures_file: Path | None = None  # It lists the rows that failed.
    kept_folder: Path | None = None  # The work folder, if it was kept for another run to resume.
    route_without_store: str = ""  # A route that embedded, and does not keep vectors on disk.


def beside(out: Path, ending: str) -> Path:
    return out.with_name(f"{out.name}.{ending}")


def check_paths(file: Path, out: Path) -> None:
    with disk_errors(out):
        if not out.parent.is_dir():
            raise SetupError(f"--out: the folder {out.parent} does not exist")
        if out.exists() and not out.is_file():
            raise SetupError(f"--out must name an ordinary file, and {out} is not one")
        for path in (out, *(beside(out, ending) for ending in ("errors", "part", "work"))):
            if path.exists() and file.exists() and path.samefile(file):
                raise SetupError(f"--out would write over {file}")


@contextmanager
def disk_errors(out: Path) -> Generator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        raise SetupError(f"Cannot write {out} or its work folder: {error}") from None
