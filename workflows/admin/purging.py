"""Forgetting stored answers and vectors."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ...schemas.planning.planner import planner_for
from ...schemas.planning.references import SharedAccounts
from ...schemas.settings.environment import SetupError
from ...schemas.settings.fields import DAY_S
from ...schemas.settings.models import Settings
from ...schemas.stored.control import Purge
from ...transport.control import Control, publish
from ...transport.outbox import Outbox
from ...transport.session import Session
from ..disk.erasing import erase_history
from ..disk.finished import Finished
from ..disk.usage import Held, measure
from ..running.parts import kafka
from ..text import counted, utc_time

_PATIENCE_S = 30


class Purged(msgspec.Struct, kw_only=True):
    tenant: str | None
    model: str | None
    at: float
    history: bool
    freed_bytes: int
    held: Held
    remains: list[str]  # A sentence for each kind of thing that is still stored.


async def purge(
    settings: Settings,
    data_dir: Path,
    *,
    tenant: str | None,
    model: str | None,
    history: bool = False,
) -> Purged:
    """Purge one tenant's or model's answers. None stands for all of them.

    On return Kafka has the purge, and each worker applies it when it reads it. `history` also
    deletes everyone's finished prompts and answers. Raises SetupError.
    """
    if history and (tenant or model):
        raise SetupError("Tenants and models share their topics, so --history is for all of them.")
    before, finished = measure(settings, data_dir), None
    async with kafka(settings, data_dir) as parts, Session() as session:
        control = await session.open(Control(parts.connection))
        outbox = await session.open(Outbox(parts.connection))
        if not control.cluster.policy:
            raise SetupError("No worker has run on these topics, so nothing is stored.")
        policy = planner_for(control.cluster.policy).policy
        if tenant and tenant not in policy.tenants:
            raise SetupError(f"Unknown tenant {tenant!r}. There are: {', '.join(policy.tenants)}")
        pinned = model and policy.aliases.get(model, model)
        message = Purge(at=time.time(), tenant=tenant, model=pinned)
        publish(outbox, parts.connection, message)
        try:
            await asyncio.wait_for(outbox.flush(), _PATIENCE_S)
        except TimeoutError:
            raise SetupError("Kafka did not take the purge. Try again.") from None
        if history:
            any_tenant = next(iter(policy.tenants))
            finished = await erase_history(
                parts.connection, outbox, tenant=any_tenant, data_dir=data_dir
            )
    held = measure(settings, data_dir)
    remains = list(_what_remains(settings, finished, held, everything=not (tenant or model)))
    if SharedAccounts(policy).tracked:
        remains.append("Who made each id that a provider has given out, in the topic `owners`.")
    return Purged(
        tenant=tenant,
        model=pinned,
        at=message.at,
        history=history,
        freed_bytes=max(0, sum(before.bytes.values()) - sum(held.bytes.values())),
        held=held,
        remains=remains,
    )


def _what_remains(
    settings: Settings, finished: Finished | None, held: Held, *, everything: bool
) -> Iterator[str]:
    def days(seconds: float) -> str:
        return counted(math.ceil(seconds / DAY_S), "day")

    promises = "Answers to jobs, idempotency keys and state-changing requests, and webhooks' marks"
    if finished is None:
        if not everything:
            yield "Other tenants' or models' answers and vectors, which are still reused."
        yield (
            f"Every prompt and answer, in Kafka for up to {days(settings.retention_s)}, and "
            f"vectors for up to {days(settings.kept_retention_s)}. "
            "`carpool purge --history` deletes them."
        )
        yield f"{promises}, which a retry still gets."
    else:
        if finished.unfinished_since < math.inf:
            since = utc_time(finished.unfinished_since)
            yield f"Unfinished work, and the prompts and answers from {since} on, when it began."
        if finished.promised_until:
            yield (
                f"{promises}, with the vectors and long-lived answers that were stored after them. "
                f"A retry depends on them until {utc_time(finished.promised_until)} or later."
            )
        if held.cluster:
            yield "The brokers' files, which nobody can read, until Kafka deletes them."
        elif finished.promised_until or finished.unfinished_since < math.inf:
            yield (
                "On disk, though Kafka no longer serves them, deleted records that share a file "
                "with those above. Purge again once those have ended."
            )
    yield (
        f"Dead letters, which hold failed prompts, for up to {days(settings.retention_s)}. "
        "`carpool dlq list` shows them."
    )
    audit_s = settings.kafka.audit_retention_days * DAY_S
    yield f"The audit, which holds no prompt or answer, for up to {days(audit_s)}."
    yield "The outputs and OUT.work folders of `embed`, `map` and `batch`, and any recordings."
