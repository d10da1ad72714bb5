"""`carpool replay`: where the requests come from, and what is done with them."""

from __future__ import annotations

import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ...cli import process
from ...client.history import Filter
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...transport.connection import Connection
from . import recording, told
from .archive import Archive
from .gather import gather
from .resend import Resend
from .serving import serve
from .source import topics
from .terminal import note

T = TypeVar("T")


@dataclass
class Replay:
    """Each mode returns False if it found a gap, a mismatch or a miss."""

    settings: Settings
    data_dir: Path
    wanted: Filter
    file: Path | None  # A recording to read in place of the topics.
    archive: Archive = field(default_factory=Archive)

    def show(self, as_json: bool, raw: bool) -> bool:
        self._fill(prompts=False)
        return told.show(self.archive, as_json, raw)

    def export(self, path: Path) -> bool:
        self._fill(prompts=True)
        return recording.export(self.archive, path)

    def check(self) -> bool:
        self._fill(prompts=True)
        return self._on_topics(lambda connection: recording.check(self.archive, connection))

    def serve(self, host: str, port: int) -> bool:
        self._fill(prompts=True)
        return process.run(serve(self.archive, self.settings, host, port))

    def send(self, confirmed: bool, as_json: bool) -> bool:
        if not self.settings.routes:
            raise SetupError("No provider is set. Pass --upstream URL, or add a route.")
        self._fill(prompts=True)
        resend = Resend(self.archive, self.settings)
        if resend.quote():
            if not confirmed and not _agreed():
                raise SetupError("Nothing was sent. --yes sends without asking.")
            self._on_topics(lambda connection: resend.send(connection, as_json))
        return resend.finish()

    def _fill(self, prompts: bool) -> None:
        archive, wanted = self.archive, self.wanted
        if self.file:
            recording.load(archive, self.file, wanted)
        else:
            if not (wanted.since or wanted.id or wanted.offsets or wanted.until < time.time()):
                # The audit outlives the answers, and its older part would be nothing but gaps.
                wanted = replace(wanted, since=time.time() - self.settings.retention_s)
            self._on_topics(lambda connection: gather(archive, connection, wanted, prompts))
        if next(archive.entries(), None) is None:
            raise SetupError(" ".join(["No requests match.", *archive.gaps]))

    def _on_topics(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        async def main() -> T:
            async with topics(self.settings, self.data_dir) as connection:
                return await work(connection)

        return process.run(main())


def _agreed() -> bool:
    note("Send them? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")
