"""What every command's process needs: a log, an event loop, signals, and errors for people."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Coroutine, Generator
from contextlib import contextmanager
from typing import Any, TypeVar

import orjson
import structlog
import typer
import uvloop

from ..schemas.errors import Refusal
from ..schemas.settings.environment import SetupError
from ..transport.broker import BrokerError
from ..workflows.running import safeguards
from ..workflows.text import printable

T = TypeVar("T")
_LEVELS = logging.getLevelNamesMapping()


def set_up_log(level: str) -> None:
    """CARPOOL_LOG overrides the level. Only `debug` lets other libraries speak."""
    number = _LEVELS.get(os.environ.get("CARPOOL_LOG", level).upper(), logging.INFO)
    if number == logging.DEBUG:
        logging.basicConfig(level=logging.INFO)
    else:
        logging.disable()
    terminal = sys.stderr.isatty()
    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else None, utc=not terminal),
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(pad_event_to=0, repr_native_str=True, sort_keys=False)
        if terminal
        else structlog.processors.JSONRenderer(orjson.dumps),
    ]
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(number),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr)
        if terminal
        else structlog.BytesLoggerFactory(sys.stderr.buffer),
        cache_logger_on_first_use=True,
    )


@contextmanager
def plain_errors() -> Generator[None]:
    """An expected mistake ends in one line and a failing exit status, not in a traceback."""
    try:
        yield
    except (SetupError, BrokerError, Refusal) as error:
        lines = f"carpool: {error}".split("\n")
        typer.echo("\n".join(map(printable, lines)), err=True)
        raise typer.Exit(1) from None


def run(work: Coroutine[Any, Any, T], log_level: str = "warning") -> T:
    """Run a command. Ctrl-C or SIGTERM cancels it so that it can drain; a second one kills it."""
    set_up_log(log_level)
    try:
        with plain_errors():
            return uvloop.run(_supervised(work))
    except asyncio.CancelledError:
        raise typer.Exit(130) from None


async def _supervised(work: Coroutine[Any, Any, T]) -> T:
    safeguards.install()
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)

    def interrupt(number: int) -> None:
        if task.cancelling():
            os._exit(128 + number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, interrupt, number)
    return await task
