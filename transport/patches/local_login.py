"""Logging in with a password that is looked up for each connection."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import aiokafka
from aiokafka.errors import KafkaConnectionError

from .clients import network_client

T = TypeVar("T")
_aiokafka: Any = aiokafka
_local_login = ContextVar("local_login", default=False)


def _is_worth_saying(record: logging.LogRecord) -> bool:
    """aiokafka warns of a password sent in the clear, but the local one stays on this machine."""
    return not (_local_login.get() and record.msg == "Sending username and password in the clear")


logging.getLogger("aiokafka.conn").addFilter(_is_worth_saying)


async def _locally(connecting: Awaitable[T]) -> T:
    _local_login.set(True)
    try:
        return await connecting
    finally:
        _local_login.set(False)


class _Client(_aiokafka.AIOKafkaClient):
    find_password: Callable[[], str | None]

    @property
    def _sasl_plain_password(self) -> str:
        if password := self.find_password():
            return password
        raise KafkaConnectionError("The embedded broker is not running")


class _LocalClient(_Client):
    """Opens no connection unless this user's embedded broker is alive at its address."""

    async def bootstrap(self) -> None:
        await _locally(_aiokafka.AIOKafkaClient.bootstrap(self))

    async def _get_conn(self, *args: Any, **options: Any) -> Any:
        return await _locally(_aiokafka.AIOKafkaClient._get_conn(self, *args, **options))


def look_up_password(
    client: Any, find_password: Callable[[], str | None], *, embedded: bool = False
) -> None:
    """Have a client that has not yet started call `find_password` whenever it connects."""
    network = network_client(client)
    network.__class__ = _LocalClient if embedded else _Client
    network.find_password = find_password
