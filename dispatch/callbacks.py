"""Posting a webhook's result to its receiver, signed as Standard Webhooks lays down."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime

from standardwebhooks import Webhook as Signer

from ..schemas.settings.signing import standard_key
from ..schemas.settings.sources import Webhook
from .provider.http import Http, Lost, NotSent

# Not a failure of the receiver's: the try was no longer wanted when its turn came.
PUT_OFF = "put off"

_TIMEOUT_S = 15
# For each webhook, so that a receiver that hangs holds up no other.
_AT_ONCE = 64


class Receiver:
    def __init__(self, name: str, url: str, hook: Webhook, http: Http) -> None:
        secret = hook.callback_secret(name)
        assert secret is not None
        self._signer = Signer(standard_key(secret))
        self._url, self._http = url, http
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def post(self, message_id: str, payload: bytes, wanted: Callable[[], bool]) -> str:
        """Try once. Returns what went wrong, or nothing."""
        async with self._turns:
            if not wanted():
                return PUT_OFF
            now = datetime.now(UTC)
            headers = {
                "content-type": "application/json",
                "user-agent": "carpool",
                "webhook-id": message_id,
                "webhook-timestamp": str(int(now.timestamp())),
                "webhook-signature": self._signer.sign(message_id, now, payload.decode()),
            }
            try:
                async with (
                    asyncio.timeout(_TIMEOUT_S),
                    self._http.open(
                        self._url, headers, payload, _TIMEOUT_S, _TIMEOUT_S
                    ) as response,
                ):
                    return "" if 200 <= response.status < 300 else f"HTTP {response.status}"
            except (NotSent, Lost, TimeoutError) as error:
                return str(error) or "timeout"
