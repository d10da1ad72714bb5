"""Process-wide settings that a worker or a gateway relies on."""

from __future__ import annotations

import asyncio
import gc
import os
import resource
from contextlib import suppress
from types import TracebackType
from typing import Any

import structlog

_INTERNAL_ERROR = 70  # EX_SOFTWARE


def install() -> None:
    """Prepare this process and its running event loop. Call it before `serving` or `calling`.

    From then on, an exception that escapes one of Carpool's timers or essential tasks ends the
    process with status 70. That affects the whole program, so nothing installs it implicitly.
    """
    _raise_file_limit()
    collect_garbage_seldom()
    asyncio.get_running_loop().set_exception_handler(_on_loop_error)


def collect_garbage_seldom() -> None:
    """Requests make many short-lived objects and few cycles, so collecting mostly wastes time."""
    gc.set_threshold(50_000, 20, 20)


def _raise_file_limit() -> None:
    """Every call and every caller is a socket."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 65_536, hard))


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    # A timer of ours that fails has left a flight without an ending, which a restart mends.
    if error and "handle" in context and _passes_through_carpool(error.__traceback__):
        structlog.get_logger().critical("stopping on an internal error", exc_info=error)
        os._exit(_INTERNAL_ERROR)
    loop.default_exception_handler(context)


def _passes_through_carpool(frames: TracebackType | None) -> bool:
    while frames and not frames.tb_frame.f_globals.get("__name__", "").startswith("carpool."):
        frames = frames.tb_next
    return frames is not None
