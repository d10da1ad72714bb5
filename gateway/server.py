"""The HTTP server of a gateway or a worker, with `/healthz`, `/readyz` and `/metrics`."""

from __future__ import annotations

import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..schemas.errors import Refusal
from ..schemas.metrics import Registry
from ..schemas.settings.environment import SetupError
from ..schemas.settings.models import Gateway

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_PROBES = frozenset(("/healthz", "/readyz", "/metrics"))
METRICS_REFUSED = "Carpool does not show its metrics to this caller"


@dataclass
class Server:
    """It listens first, so that a taken port is found at once. Parts are added as they start."""

    registry: Registry = field(default_factory=Registry)
    checks: list[Callable[[], bool]] = field(default_factory=list[Callable[[], bool]])
    handler: Handler | None = None
    check_metrics: Callable[[web.BaseRequest], None] | None = None  # Raises Refusal.
    started: bool = False
    url: str = ""
    _runner: web.ServerRunner | None = None

    @property
    def ready(self) -> bool:
        return self.started and all(check() for check in self.checks)

    @asynccontextmanager
    async def listening(
        self, host: str, port: int, tls: ssl.SSLContext | None, grace_s: float
    ) -> AsyncGenerator[None]:
        server = web.Server(
            self._handle,
            access_log=None,
            keepalive_timeout=75,
            # Cancelling the handler of a caller that hangs up is what withdraws its request.
            handler_cancellation=True,
            # Or aiohttp would go on inflating a refused body, with every other caller waiting.
            auto_decompress=False,
        )
        runner = self._runner = web.ServerRunner(server, shutdown_timeout=grace_s)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port, ssl_context=tls, backlog=4096).start()
            except OSError as error:
                cause = (error.strerror or "").rpartition(": ")[2]
                why = f"Cannot listen on {host}:{port} ({cause}). Choose another --port."
                raise SetupError(why) from None
            shown = f"[{host}]" if ":" in host else host
            self.url = f"{'https' if tls else 'http'}://{shown}:{runner.addresses[0][1]}"
            yield
        finally:
            await self.drain()

    async def drain(self) -> None:
        """Stop listening, and let the requests in progress finish."""
        self.started = False
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    def _handle(self, request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        if self.handler and request.path not in _PROBES:
            return self.handler(request)
        return self._probe(request)

    def _metrics(self, request: web.BaseRequest) -> web.Response:
        try:
            if self.check_metrics:
                self.check_metrics(request)
        except Refusal as refusal:
            status = 401 if refusal.fault.code == "unauthorized" else 403
            return web.Response(status=status, text=f"{METRICS_REFUSED}. {refusal}\n")
        metrics = generate_latest(self.registry)
        return web.Response(body=metrics, headers={"content-type": CONTENT_TYPE_LATEST})

    async def _probe(self, request: web.BaseRequest) -> web.Response:
        path = request.path
        if path == "/metrics":
            return self._metrics(request)
        if path == "/healthz" or (path == "/readyz" and self.ready):
            return web.Response(text="ok\n")
        if path == "/readyz" or not self.started:
            return web.Response(status=503, text="not ready\n", headers={"retry-after": "1"})
        return web.Response(status=404, text=f"A worker serves {', '.join(sorted(_PROBES))}\n")


def tls_context(settings: Gateway) -> ssl.SSLContext | None:
    if not settings.tls_cert_file and not settings.tls_key_file:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert_file or "", settings.tls_key_file)
    except OSError as error:
        raise SetupError(
            f"gateway.tls_cert_file and tls_key_file cannot be used: {error}"
        ) from None
    return context
