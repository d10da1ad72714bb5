"""Forgetting stored answers and vectors."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path

from ...schemas.planning.planner import planner_for
from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.control import Purge
from ...transport.control import Control, publish
from ...transport.outbox import Outbox
from ...transport.session import Session
from ..running.parts import kafka

_PATIENCE_S = 30


async def purge(
    settings: Settings, data_dir: Path, *, tenant: str | None, model: str | None
) -> Purge:
    """Purge one tenant's or model's answers. None stands for all of them.

    On return Kafka has the purge, and each worker applies it when it reads it. Raises SetupError.
    """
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
        return message
