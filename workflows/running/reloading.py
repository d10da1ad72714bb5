"""Taking new settings, and secrets that have changed, without a restart."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, cast

import structlog
from aiokafka.errors import KafkaError
from pydantic import BaseModel

from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings

log = structlog.get_logger()

_POLL_S = 1
# These shape sockets, topics or memory as a part starts. A section's name stands for all of it.
NEEDS_RESTART = (
    "grace_s",
    "kafka",
    "worker",
    "gateway.memory_mb",
    "gateway.body_timeout_s",
    "gateway.tls_cert_file",
    "gateway.tls_key_file",
)

_Stamps = dict[Path, tuple[int, ...]]


class Reloader:
    """Applies the settings when it is asked to, and the same ones again when a secret changes."""

    def __init__(
        self,
        *,
        load: Callable[[], Settings],
        read_text: Callable[[], str],
    ) -> None:
        """`load` raises SetupError, here too. `read_text` gives the settings file as it is now."""
        self._load, self._read_text = load, read_text
        self._text, self.settings = read_text(), load()
        self._applied = self._seen = _stamps(self.settings)
        self._asked = asyncio.Event()
        self.ask = self._asked.set

    async def run(self, apply: Callable[[Settings], Awaitable[None]]) -> None:
        """`apply` raises SetupError, having changed nothing, if the settings cannot be used."""
        while True:
            try:
                await asyncio.wait_for(self._asked.wait(), _POLL_S)
            except TimeoutError:
                await self._refresh(apply)
            else:
                self._asked.clear()
                await self._reload(apply)

    async def _reload(self, apply: Callable[[Settings], Awaitable[None]]) -> None:
        try:
            text = self._read_text()
            settings, waiting = without_fixed_changes(self._load(), self.settings)
            stamps = _stamps(settings)
            await apply(settings)
        except (SetupError, KafkaError) as error:
            return log.error("the new settings are refused; the old go on", reason=str(error))
        self.settings, self._text = settings, text
        self._applied = self._seen = stamps
        if waiting:
            log.warning("these settings change only with a restart", settings=waiting)
        log.info("the settings are reloaded")

    async def _refresh(self, apply: Callable[[Settings], Awaitable[None]]) -> None:
        stamps = await asyncio.to_thread(_stamps, self.settings)
        if stamps == self._seen:
            return
        self._seen = stamps
        changed = {path for path, stamp in stamps.items() if stamp != self._applied[path]}
        try:
            self._check_addresses(changed)
            await apply(self.settings)
        except (SetupError, KafkaError) as error:
            return log.error("a changed secret is refused; the old go on", reason=str(error))
        self._applied = stamps
        log.info("secrets are read again", files=sorted(map(str, changed)))

    def _check_addresses(self, changed: set[Path]) -> None:
        """A provider's new key may be meant for an address that has yet to be loaded."""
        routes = self.settings.routes
        rekeyed = [name for name, route in routes.items() if route.api_key_file in changed]
        if not rekeyed or (text := self._read_text()) == self._text:
            return
        try:
            written = self._load().routes
            moved = [
                name for name in rekeyed if _places(written.get(name)) != _places(routes[name])
            ]
        except SetupError:
            # A broken file must not let a token expire, unless its addresses were being edited.
            moved = (
                rekeyed if _lines_with_addresses(text) != _lines_with_addresses(self._text) else []
            )
        if moved:
            raise SetupError(
                f"The key of the route {moved[0]} has changed, and so may its address in the "
                "settings file. Send SIGHUP to take both together."
            )


def _places(route: Any) -> object:
    """Where a route's key comes from, and where it is sent."""
    return route and (route.api_key_file, route.identity, route.balance)


def _lines_with_addresses(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if "://" in line]


def without_fixed_changes(new: Settings, old: Settings) -> tuple[Settings, list[str]]:
    """The new settings with the old values of those that need a restart, and the names of those."""
    update: dict[str, Any] = {}
    waiting: list[str] = []
    for fixed in NEEDS_RESTART:
        name, _, only = fixed.partition(".")
        was, now = getattr(old, name), update.get(name, getattr(new, name))
        if isinstance(was, BaseModel):
            kept = {field: value for field, value in was if only in ("", field)}
            waiting += [
                f"{name}.{key}" for key, value in kept.items() if getattr(now, key) != value
            ]
            update[name] = now.model_copy(update=kept)
        elif was != now:
            waiting.append(name)
            update[name] = was
    return new.model_copy(update=update), waiting


def _stamps(settings: Settings) -> _Stamps:
    """What changes with each secret's file, even if it is swapped by a link, as in Kubernetes."""
    stamps: _Stamps = {}
    # Kafka's clients read their own files whenever they connect.
    for path in _files([section for name, section in settings if name != "kafka"]):
        try:
            found = path.stat()
            stamps[path] = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        except (OSError, ValueError):  # Reading it says why.
            stamps[path] = ()
    return stamps


def _files(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel):
        yield from _files([getattr(value, name) for name in value.model_fields_set])
    elif isinstance(value, dict):
        yield from _files(list(cast(dict[str, object], value).values()))
    elif isinstance(value, list):
        for each in cast(list[object], value):
            yield from _files(each)
