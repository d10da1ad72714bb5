"""What `embed` and `batch` each supply, and the numbers that both report."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from ...schemas.errors import Fault
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from .lines import Bad
from .work import Row, Stored


class Asked(NamedTuple):
    """A row, and the requests that answer it."""

    line: int
    id: object
    plans: list[Plan]
    note: str = ""


class Finished(NamedTuple):
    row: Row
    answers: list[Stored]
    failure: Fault | None


class Job(Protocol):
    file: Path
    out: Path
    # Errors that mean the same for every row, besides those that always do.
    stoppers: tuple[str, ...]
    keeps_failures: bool  # Failed rows are in OUT. Otherwise they are listed beside it.

    def open(self) -> None:
        """Raises SetupError for what can be known to be wrong before Carpool is started."""

    def ask(
        self, planner: Planner, options: dict[str, Any], is_new: Callable[[str], bool]
    ) -> Iterator[Asked | Bad]: ...

    def write(self, file: BinaryIO, rows: Iterator[Finished]) -> None: ...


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
