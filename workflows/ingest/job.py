"""What `embed`, `map` and `batch` each supply, and the numbers that all three report."""

from __future__ import annotations

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ...schemas.settings.environment import SetupError
from ..disk.usage import Held
from .answered import Answered
from .formats.blocks import Block
from .formats.files import STDIN, File, find_files

Paths = Path | Sequence[Path]


@dataclass(slots=True, kw_only=True)
class Planned:
    """The requests that answer a block's rows, in order. A bad row has none."""

    keys: list[str]  # Their ids. Rows that may share an answer have the same one, in every run.
    plans: list[Plan]
    counts: list[int]  # How many of them each row has.
    lasting: list[bool] | bool = False  # Whether a finished run may carry each answer over.
    notes: list[Any] = field(default_factory=list[Any])  # The job's own, for writing each row.


class Job(ABC):
    """One run. Making one raises SetupError for whatever is already plainly wrong."""

    # Errors that mean the same for every row, besides those that always do.
    fatal_codes: tuple[str, ...] = ()
    in_flight = 512  # The most inputs that wait for an answer at once, unless the run says.
    keeps_failures = False  # Failed rows are in OUT, as well as in the list beside it.

    def __init__(self, out: Path) -> None:
        self.out = out
        self.files: list[File] = []
        self.notices: list[str] = []  # What its user should know of how the input was read.

    def _find_files(self, given: Paths, *, format: str | None, encoding: str) -> None:
        paths = [given] if isinstance(given, Path) else list(given)
        _check_paths(paths, self.out)
        self.files = find_files(paths, format=format, encoding=encoding, notice=self.notices.append)

    def _begin_reading(self, blocks: Iterator[Block]) -> None:
        """Read the first rows now, so that a wrong file is refused before anything is started."""
        if (first := next(blocks, None)) is None:
            raise SetupError(
                f"{self.files[0] if len(self.files) == 1 else 'The input'} has no rows"
            )
        self._blocks = chain([first], blocks)

    def read(self) -> Iterator[Block]:
        """The whole input, once. It runs in a thread, and ends before any request is sent."""
        return self._blocks

    @abstractmethod
    def plan(self, block: Block, planner: Planner, options: dict[str, Any]) -> Planned:
        """A row that is refused is added to the block's bad ones."""

    @abstractmethod
    def write(self, file: BinaryIO, blocks: Iterator[Answered]) -> None:
        """Write OUT, in a thread, while later blocks are fetched. It must take every block."""


class FailedRow(NamedTuple):
    file: str
    line: int
    id: object
    why: str


@dataclass(slots=True)
class Summary:
    rows: int = 0
    failed: int = 0  # Rows.
    inputs: int = 0
    distinct: int = 0  # Inputs. Each is resumed, cached or sent.
    resumed: int = 0  # From the work folder: an earlier run paid for them.
    cached: int = 0  # Or shared with another caller.
    sent: int = 0
    calls: int = 0
    tokens: int = 0  # Billed in this run.
    tokens_saved: int = 0
    seconds: float = 0
    out: str | None = None
    notices: list[str] = field(default_factory=list[str])
    held: Held | None = None  # In the data folder, once the run has ended.


@dataclass(slots=True)
class Progress:
    """How a run stands. It is one object, which changes as the run goes on."""

    summary: Summary = field(default_factory=Summary)
    writing: bool = False  # Every row has its answers, and the rest of OUT is being written.
    succeeded: bool = False  # OUT is written, and no more rows failed than were allowed to.
    failures_file: Path | None = None  # It lists the rows that failed.
    kept_folder: Path | None = None  # The work folder, if it was kept for another run.
    route_without_store: str = ""  # A route that embedded, and does not keep vectors on disk.


def beside(out: Path, ending: str) -> Path:
    return out.with_name(f"{out.name}.{ending}")


def _check_paths(paths: list[Path], out: Path) -> None:
    with disk_errors(out):
        if not out.parent.is_dir():
            raise SetupError(f"--out: the folder {out.parent} does not exist")
        if out == STDIN or (out.exists() and not out.is_file()):
            raise SetupError(f"--out must name an ordinary file, and {out} is not one")
        own = [out, *(beside(out, ending) for ending in ("errors", "part", "work"))]
        for path in (each for each in paths if each != STDIN and each.exists()):
            if any(each.exists() and each.samefile(path) for each in own):
                raise SetupError(f"--out would write over {path}")
            if out.resolve().is_relative_to(path.resolve()):
                raise SetupError(f"--out is inside {path}, so the next run would take it for input")


@contextmanager
def disk_errors(out: Path) -> Generator[None]:
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        raise SetupError(f"Cannot write {out} or its work folder: {error}") from None
