"""`embed` and `map` for lists and data frames. These block, and work inside a running loop too."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from ...schemas.bodies.fingerprint import Json, digest
from ...schemas.settings.environment import SetupError
from ..running.config import data_folder, load_settings
from ..running.embedded import make_private
from .answered import Answered
from .blocking import quieten_logs, wait_for
from .embed import EmbedJob
from .formats.frames import GivenRows
from .job import FailedRow, Job, Summary
from .prompting import MapJob
from .run import run_job

_PASSED_ON = ("tenant", "workload", "priority", "tier", "in_flight", "max_errors", "fresh")


class RunOptions(TypedDict, total=False):
    """As the commands' flags."""

    config: Path | str
    upstream: str
    data_dir: Path | str
    tenant: str
    workload: str
    priority: int
    tier: str
    in_flight: int
    max_errors: int
    fresh: bool


class RowsFailed(Exception):
    """More rows failed than `max_errors` allows. A row's `line` is its position, from 1."""

    def __init__(self, rows: list[FailedRow], summary: Summary) -> None:
        first = rows[0]
        super().__init__(
            f"{len(rows):,} of {summary.rows:,} rows failed. The first is at position "
            f"{first.line - 1}: {first.why}"
        )
        self.rows, self.summary = rows, summary


def embed_texts(
    texts: Any,
    *,
    model: str,
    text_column: str = "text",
    dimensions: int | None = None,
    task_type: str | None = None,
    **options: Unpack[RunOptions],
) -> NDArray[np.float32]:
    """A row of floats for each text, in order. A row that may fail under `max_errors` is NaN.

    `texts` is a list, array or series of strings, or a data frame or a list of dicts.
    Raises RowsFailed, or SetupError or Refusal if no row can be served.
    """
    rows = GivenRows(texts, lone_column=text_column)
    if not rows.count:
        return np.zeros((0, dimensions or 0), np.float32)

    class Gathering(EmbedJob):
        vectors: NDArray[np.float32] | None = None

        def write(self, file: BinaryIO, blocks: Iterator[Answered]) -> None:
            for answered in blocks:
                if not len(found := self.vectors_of(answered)):
                    continue
                if self.vectors is None:
                    self.vectors = np.full((rows.count, found.shape[1]), np.nan, np.float32)
                lines = np.delete(answered.block.lines, list(answered.failures))
                self.vectors[lines - 1] = found

    with tempfile.TemporaryDirectory() as folder:
        job = Gathering(
            rows,
            Path(folder, "vectors.jsonl"),
            model=model,
            text_column=text_column,
            dimensions=dimensions,
            task_type=task_type,
        )
        _run(job, options)
    assert job.vectors is not None
    return job.vectors


def map_rows(
    rows: Any,
    *,
    model: str,
    prompt: str,
    schema: Json | None = None,
    temperature: float | None = None,
    **options: Unpack[RunOptions],
) -> Any:
    """The rows with the schema's fields, or else `answer`. A row that may fail has None there.

    A pandas or Polars data frame or an Arrow table gives another. Anything else gives a list of
    dicts, and a string stands for `{"text": ...}`. Raises as `embed_texts` does.
    """
    source, answers = GivenRows(rows, lone_column="text"), dict[int, Json]()

    class Gathering(MapJob):
        def write(self, file: BinaryIO, blocks: Iterator[Answered]) -> None:
            for answered in blocks:
                for place, fields in self.answers_of(answered).items():
                    answers[answered.block.lines[place] - 1] = fields

    if not source.count:
        return rows
    # Each question has a work folder of its own, which carries its answers to the next call.
    data_dir = _data_dir(options)
    make_private(data_dir)
    (folder := data_dir / "work").mkdir(mode=0o700, exist_ok=True)
    out = folder / f"{digest(model, prompt, schema, options.get('tenant'))[:32]}.jsonl"
    job = Gathering(
        source, out, model=model, prompt=prompt, schema=schema, temperature=temperature, keep=()
    )
    if taken := set(job.added).intersection(source.names):
        raise SetupError(f"The rows have a column {min(taken)!r}, and so would the answers")
    _run(job, options)
    places = range(source.count)
    return source.beside({n: [answers.get(at, {}).get(n) for at in places] for n in job.added})


def _data_dir(options: RunOptions) -> Path:
    return data_folder(_path(options.get("data_dir"), variable="CARPOOL_DATA_DIR"))


def _path(given: Path | str | None, *, variable: str) -> Path | None:
    return Path(named).expanduser() if (named := given or os.environ.get(variable)) else None


def _run(job: Job, options: RunOptions) -> None:
    failed: list[FailedRow] = []
    config = _path(options.get("config"), variable="CARPOOL_CONFIG")
    upstream = options.get("upstream")
    passed_on: dict[str, Any] = {name: each for name, each in options.items() if name in _PASSED_ON}
    quieten_logs()
    progress = wait_for(
        run_job(
            job,
            settings=load_settings(config, upstream),
            data_dir=_data_dir(options),
            same_route=bool(upstream),
            on_failed_row=failed.append,
            **passed_on,
        )
    )
    if not progress.succeeded:
        raise RowsFailed(failed, progress.summary)
