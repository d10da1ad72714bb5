"""Posting the results of webhooks for the core, each once it is safe to."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from ...dispatch.callbacks import PUT_OFF, Receiver
from ...dispatch.provider.http import Http
from ...schemas.settings.models import Settings
from ...transport.outbox import Outbox
from ..core.state.context import Callback
from .supervisor import Supervisor


class Callbacks:
    def __init__(
        self,
        settings: Settings,
        *,
        http: Http,
        outbox: Outbox,
        supervisor: Supervisor,
        is_owner: Callable[[], bool],
    ) -> None:
        """Raises SetupError if a secret is missing."""
        self._outbox, self._supervisor, self._is_owner = outbox, supervisor, is_owner
        self._tries: set[asyncio.Task[None]] = set()
        self._http = http
        self.receivers = self.receivers_for(settings)

    def receivers_for(self, settings: Settings) -> dict[str, Receiver]:
        """Reads their secrets, and changes nothing. Raises SetupError."""
        return {
            name: Receiver(name, hook.callback_url, hook, self._http)
            for name, hook in settings.webhooks.items()
            if hook.callback_url
        }

    def post(self, callback: Callback) -> None:
        receiver = self.receivers[callback.webhook]
        self._tries.add(task := self._supervisor.spawn(self._try(callback, receiver)))
        task.add_done_callback(self._tries.discard)

    async def wait(self, timeout_s: float) -> None:
        """For the tries that are under way."""
        if self._tries:
            await asyncio.wait(self._tries, timeout=timeout_s)

    async def _try(self, callback: Callback, receiver: Receiver) -> None:
        def is_wanted() -> bool:
            # In a rebalance or after a freeze, another worker may have a newer result to deliver.
            return self._is_owner() and callback.is_wanted()

        await self._outbox.flush()
        failure = await receiver.post(callback.id, callback.payload, is_wanted)
        if failure == PUT_OFF:
            callback.on_put_off(time.time())
        else:
            callback.on_tried(failure, time.time())
