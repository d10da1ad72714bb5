"""The modes of `replay`. Each returns False if it found a gap, a mismatch or a miss."""

from __future__ import annotations

import asyncio
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..schemas.settings.environment import SetupError
from ..schemas.settings.models import Settings
from ..workflows.history import recording
from ..workflows.history.archive import Archive, Entry
from ..workflows.history.resend import Resend, Resent
from ..workflows.history.responses import recorded_responses
from ..workflows.history.serving import serving_recording
from ..workflows.history.source import topics
from ..workflows.text import counted
from . import process
from .output.replay import print_comparison, print_quote, print_resent, print_response, report_gaps
from .output.terminal import note


def show(archive: Archive, *, as_json: bool, raw: bool) -> bool:
    count, gaps = 0, Counter[str]()
    for response in recorded_responses(archive):
        count += 1
        if response.gap:
            gaps[response.gap] += 1
        print_response(response, as_json=as_json, raw=raw)
    note(f"Replayed {count - gaps.total():,} of {counted(count, 'request')}.")
    return report_gaps(archive, gaps)


def export(archive: Archive, path: Path) -> bool:
    exported = recording.export(archive, path)
    note(f"Wrote {counted(exported.requests, 'request')} to {path}.")
    return report_gaps(archive, exported.gaps)


def check(archive: Archive, *, settings: Settings, data_dir: Path) -> bool:
    def on_mismatch(entry: Entry, problem: str) -> None:
        note(f"{entry.outcome.id} from {entry.outcome.caller}: {problem}")

    async def main() -> recording.Checked:
        async with topics(settings, data_dir) as connection:
            return await recording.check(archive, connection, on_mismatch=on_mismatch)

    requests, mismatches = process.run(main())
    note(f"{requests - mismatches:,} of {counted(requests, 'request')} match the audit.")
    return not mismatches


def serve(archive: Archive, *, settings: Settings, host: str, port: int) -> bool:
    misses = 0

    def on_miss(why: str) -> None:
        nonlocal misses
        misses += 1
        note(f"Miss: {why}")

    async def main() -> None:
        server = serving_recording(
            archive, settings=settings, host=host, port=port, on_miss=on_miss
        )
        with suppress(asyncio.CancelledError):
            async with server as served:
                answers = counted(served.answers, "recorded answer")
                print(f"Carpool is ready at {served.url} with {answers}", flush=True)
                await asyncio.Future()

    process.run(main())
    note(f"Misses: {misses:,}.")
    return not misses


def send(
    archive: Archive, *, settings: Settings, data_dir: Path, confirmed: bool, as_json: bool
) -> bool:
    resend = Resend(archive, settings)

    async def main() -> Resent:
        async with topics(settings, data_dir) as connection:
            resent = await resend.send(
                connection, on_comparison=partial(print_comparison, as_json=as_json)
            )
            print_resent(resent)
            return resent

    quote, failed = resend.quote(), 0
    print_quote(quote)
    if quote.generations or quote.inputs:
        if not confirmed and not _agreed():
            raise SetupError("Nothing was sent. --yes sends without asking.")
        failed = process.run(main()).verdicts["failed"]
    return report_gaps(archive, quote.gaps) and not failed


def _agreed() -> bool:
    note("Send them? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")
