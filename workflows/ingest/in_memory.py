"""`embed` and `map` for lists and data frames. These block, and work inside a running loop too."""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
from collections.abc import Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, TypeVar, Unpack, cast

import numpy as np
import structlog
import uvloop
from numpy.typing import NDArray

from ...schemas.bodies.fingerprint import Json, digest
from ...schemas.settings.environment import SetupError
from ..running.config import data_folder, load_settings
from ..running.embedded import make_private
from .answered import Answered
from .embed import EmbedJob
from .formats.arrow import arrow
from .formats.blocks import BLOCK_ROWS, Block, Columns, Row
from .formats.json_rows import object_blocks
from .formats.parquet import arrow_blocks
from .job import FailedRow, Job, Summary
from .prompting import MapJob
from .run import run_job

T = TypeVar("T")
_WHERE = "The input"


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
    rows = _Rows(texts, lone_column=text_column)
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
    source, answers = _Rows(rows, lone_column="text"), dict[int, Json]()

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


class _Rows:
    """A program's rows as a job's input. Their ids are their positions."""

    def __init__(self, given: Any, *, lone_column: str) -> None:
        if isinstance(given, str | bytes | Mapping):
            raise SetupError("Give a list or a data frame, and not a single text or row")
        self._frame: Any = given if hasattr(given, "columns") else None
        self._dicts: list[Json] = []
        if self._frame is None:
            values: Iterable[Any] = given.to_pylist() if hasattr(given, "to_pylist") else given
            self._dicts = [_as_dict(each, lone_column) for each in values]
            self.names = list({name: None for each in self._dicts for name in each})
        else:
            self.names = list(map(str, getattr(given, "column_names", given.columns)))
        self.count = len(self._dicts if self._frame is None else self._frame)

    def blocks(self, wanted: Columns) -> Iterator[Block]:
        chosen = wanted.among(self.names, _WHERE)._replace(id=None)
        if self._frame is None:
            rows = (
                Row(line=n, number=n, size=0, value={key: each.get(key) for key in chosen.needed})
                for n, each in enumerate(self._dicts, 1)
            )
            blocks = object_blocks(_WHERE, rows, wanted)
        else:
            try:
                columns = {name: arrow.array(self._frame[name]) for name in chosen.needed}
            except arrow.ArrowException as error:
                raise SetupError(f"A column holds values of mixed kinds: {error}") from None
            batches = arrow.table(columns).combine_chunks().to_batches(BLOCK_ROWS)
            blocks = arrow_blocks(_WHERE, batches, chosen, {})
        return blocks

    def beside(self, columns: dict[str, list[Any]]) -> Any:
        """The rows as they were given, with these columns added."""
        frame = self._frame
        if frame is None:
            return [
                row | {name: values[place] for name, values in columns.items()}
                for place, row in enumerate(self._dicts)
            ]
        if hasattr(frame, "assign"):  # pandas
            return frame.assign(**columns)
        if hasattr(frame, "hstack"):  # Polars
            return frame.hstack(frame.__class__(columns))
        for name, values in columns.items():
            frame = frame.append_column(name, arrow.array(values))
        return frame


def _as_dict(row: object, lone_column: str) -> Json:
    if isinstance(row, Mapping):
        return dict(cast(Json, row))
    return {lone_column: str(row) if isinstance(row, str) else row}  # numpy has its own strings.


def _data_dir(options: RunOptions) -> Path:
    return data_folder(_path(options.get("data_dir"), variable="CARPOOL_DATA_DIR"))


def _path(given: Path | str | None, *, variable: str) -> Path | None:
    return Path(named).expanduser() if (named := given or os.environ.get(variable)) else None


def _run(job: Job, options: RunOptions) -> None:
    failed: list[FailedRow] = []
    config = _path(options.get("config"), variable="CARPOOL_CONFIG")
    upstream = options.get("upstream")
    _quieten_logs()
    progress = _wait_for(
        run_job(
            job,
            settings=load_settings(config, upstream),
            data_dir=_data_dir(options),
            tenant=options.get("tenant"),
            workload=options.get("workload"),
            priority=options.get("priority", 4),
            tier=options.get("tier"),
            in_flight=options.get("in_flight"),
            max_errors=options.get("max_errors", 0),
            fresh=options.get("fresh", False),
            same_route=bool(upstream),
            on_failed_row=failed.append,
        )
    )
    if not progress.succeeded:
        raise RowsFailed(failed, progress.summary)


def _quieten_logs() -> None:
    """Unless the program has set its logs up, each step of a worker's start would be printed."""
    if not structlog.is_configured():
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    for library in map(logging.getLogger, ("aiokafka", "faust", "mode")):
        if not library.hasHandlers():
            library.addHandler(logging.NullHandler())


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    """In a thread, since a notebook's own has a loop already. An interrupt cancels the work."""
    loop = uvloop.new_event_loop()
    task = loop.create_task(work)

    async def watch() -> T:
        return await task

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(watch())

    with ThreadPoolExecutor(1, thread_name_prefix="carpool") as pool:
        running = pool.submit(run)
        try:
            wait([running])
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
    return running.result()
