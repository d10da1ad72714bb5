"""Making a write to a socket that was just reset an ordinary connection error.

aiokafka hears of a reset a few turns of the event loop late. A write in between makes uvloop raise
RuntimeError, which silently ends the task that refreshes metadata. Each later retry of that client
then waits for the refresh, for ever.
"""

from __future__ import annotations

from typing import Any

from aiokafka import conn

_conn: Any = conn
_send = _conn.AIOKafkaConnection.send


def _send_unless_reset(self: Any, *args: Any, **options: Any) -> Any:
    if self._writer and self._writer.is_closing():
        self.close(reason=_conn.CloseReason.CONNECTION_BROKEN)  # So that `_send` says so.
    return _send(self, *args, **options)


def install() -> None:
    """For the whole process. Doing so again changes nothing."""
    _conn.AIOKafkaConnection.send = _send_unless_reset
