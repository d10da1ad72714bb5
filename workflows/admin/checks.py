"""The doctor's checks. Where start-up has a check of its own, that one is run."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from ...client.caller import Caller
from ...dispatch.callbacks import Receiver
from ...dispatch.provider.http import Http, Lost, NotSent
from ...gateway.access import Access
from ...gateway.server import METRICS_REFUSED, Server, tls_context
from ...gateway.webhooks import Webhooks
from ...schemas.dialects import DIALECTS
from ...schemas.dialects.values import obj
from ...schemas.events.public import MAX_BODY_BYTES
from ...schemas.settings.environment import SetupError
from ...schemas.settings.kafka import Kafka
from ...schemas.settings.models import Settings
from ...schemas.settings.routes import Route
from ...schemas.sources.topic import TopicRenderer
from ...transport import topic_setup
from ...transport.broker import jars
from ...transport.connection import Connection
from ...transport.session import read_cluster
from ..disk.folder import connection_to, known_address
from ..disk.usage import measure
from ..running.config import DEFAULT_FILE, check_not_itself, load_settings
from ..running.upstreams import NO_PROVIDER, UPSTREAM_KEY

_TIMEOUT_S = 10


class Finding(msgspec.Struct):
    check: str
    status: Literal["ok", "warn", "fail"]
    message: str


class Doubt(Exception):
    """Something that may be wrong, but would not stop Carpool."""


async def examine(
    *,
    config: Path | None = None,
    upstream: str | None = None,
    workload: str | None = None,
    host: str,
    port: int,
    data_dir: Path,
) -> list[Finding]:
    """Check what `carpool up` would need. It changes nothing, and makes no paid call."""
    try:
        settings = load_settings(config, upstream, workload)
    except SetupError as error:
        return [Finding(check="settings", status="fail", message=str(error))]
    http = Http()
    checks = {
        "settings": _settings(settings, config, host, port),
        "data folder": _data_folder(settings, data_dir),
        "port": _port(settings, host, port, http),
        "keys": _keys(settings, host),
        **{f"route {n}": _route(n, route, http) for n, route in settings.routes.items()},
        **{f"webhook {name}": _webhook(settings, name, http) for name in settings.webhooks},
        **{f"pipeline {name}": _pipeline(settings, name) for name in settings.pipelines},
    }
    try:
        found = asyncio.gather(*(_finding(name, check) for name, check in checks.items()))
        cluster = await _cluster(settings, data_dir)
        return [*await found, *cluster]
    finally:
        await http.close()


async def _finding(name: str, check: Awaitable[str]) -> Finding:
    try:
        async with asyncio.timeout(2 * _TIMEOUT_S):
            return Finding(check=name, status="ok", message=await check)
    except Doubt as doubt:
        return Finding(check=name, status="warn", message=str(doubt))
    except SetupError as error:
        return Finding(check=name, status="fail", message=str(error))
    except TimeoutError:
        why = f"No answer came in {2 * _TIMEOUT_S} s. Check its address, and any firewall."
        return Finding(check=name, status="fail", message=why)


async def _settings(settings: Settings, config: Path | None, host: str, port: int) -> str:
    if not settings.routes:
        raise SetupError(NO_PROVIDER)
    check_not_itself(settings, host, port)
    path = config or DEFAULT_FILE
    return f"{path} is valid" if path.exists() else "No file; `carpool init` writes one"


async def _data_folder(settings: Settings, folder: Path) -> str:
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise SetupError(f"{nearest} is not a folder you can write to. Choose another --data-dir.")
    return str(await asyncio.to_thread(measure, settings, folder))


async def _port(settings: Settings, host: str, port: int, http: Http) -> str:
    tls = tls_context(settings.gateway)
    try:
        async with Server().listening(host, port, tls, 0):
            return f"{host}:{port} is free"
    except SetupError as taken:
        if tls:  # Its certificate need not name this address, so it cannot be asked.
            raise Doubt(f"Unless that is Carpool running: {taken}") from None
        with suppress(NotSent, Lost, OverflowError):
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"
            async with http.open(url, {}, None, 2, 2) as response:
                body = await response.read(MAX_BODY_BYTES)
                if b"# TYPE carpool_" in body or body.startswith(METRICS_REFUSED.encode()):
                    return f"Carpool is running at {host}:{port}"
        raise


async def _keys(settings: Settings, host: str) -> str:
    Access(settings).check_host(host)
    if keyed := [name for name, tenant in settings.tenants.items() if tenant.key_sources]:
        return f"Set for {', '.join(keyed)}"
    return "None are set, so only programs on this machine may call"


async def _pipeline(settings: Settings, name: str) -> str:
    TopicRenderer(name, settings.pipelines[name])
    return "Its templates are valid"


async def _webhook(settings: Settings, name: str, http: Http) -> str:
    hook = settings.webhooks[name]
    unstarted = Caller(Connection(Kafka()), [hook.tenant])
    Webhooks(settings.model_copy(update={"webhooks": {name: hook}}), unstarted)
    if hook.callback_url:
        Receiver(name=name, url=hook.callback_url, hook=hook, http=http)
    return "Its secrets are set, and its templates are valid"


async def _route(name: str, route: Route, http: Http) -> str:
    dialect, secret = DIALECTS[route.dialect], route.api_key(name)
    headers = dialect.headers(route, secret and secret.read())
    url = dialect.catalogue_address(route, "")
    try:
        async with http.open(url, headers, None, _TIMEOUT_S, _TIMEOUT_S) as response:
            status, body = response.status, await response.read(MAX_BODY_BYTES)
    except (NotSent, Lost, OverflowError) as error:
        why = f"{route.base_url} does not answer ({error}). Start the provider, or fix base_url."
        raise SetupError(why) from None
    # The body is never shown: providers quote the key in it.
    if status in dialect.bad_key_statuses(route):
        fix = (
            f"Check {secret.source}."
            if secret
            else f"Set api_key_env, or with --upstream {UPSTREAM_KEY}."
        )
        raise SetupError(f"{route.base_url} wants a valid key (HTTP {status}). {fix}")
    if status == 403:
        raise Doubt(f"{route.base_url} does not let this key list models. Check its permissions.")
    if status == 404 and not dialect.kind(route.kind).lists_models:
        return f"{route.base_url} answers. Azure's deployments and key show only in a paid call"
    if 300 <= status < 400:
        raise SetupError(f"{route.base_url} redirects. Set base_url to the final address.")
    with suppress(ValueError, LookupError, RecursionError, msgspec.DecodeError):
        if status == 200:
            models, more = dialect.catalogue_page(obj(msgspec.json.decode(body)))
            return f"{route.base_url} lists {len(models)}{' or more' if more else ''} models"
    usual = dialect.kind(route.kind).base_url_hint
    raise Doubt(f"{url} gave HTTP {status} and no list of models. Check base_url, which {usual}.")


async def _cluster(settings: Settings, data_dir: Path) -> list[Finding]:
    """Each check needs the one before it to pass."""
    address = None
    with suppress(OSError):  # The check of the data folder reports it.
        address = known_address(settings.kafka, data_dir)
    if not address:
        fetched = all(jar.cached() for jar in jars.pinned())
        first = "" if fetched else ", after fetching Kafka from Maven Central"
        return [
            Finding(
                check="kafka",
                status="ok",
                message=f"`carpool up` will start the embedded broker{first}",
            )
        ]

    async def run(check: Callable[[Settings, Connection], Awaitable[str]]) -> str:
        return await check(settings, connection_to(address, settings.kafka, data_dir))

    findings: list[Finding] = []
    for name, check in (("kafka", _kafka), ("topics", _topics), ("workers", _workers)):
        findings.append(await _finding(name, run(check)))
        if findings[-1].status != "ok":
            break
    for name in settings.pipelines if findings[-1].check == "workers" else ():
        findings.append(await _finding(f"lag of {name}", run(partial(_lag, name))))
    return findings


async def _lag(name: str, settings: Settings, connection: Connection) -> str:
    report = (await read_cluster(connection)).pipelines(time.time()).get(name)
    if report is None:
        raise Doubt("No worker runs this pipeline.")
    if report.problem:
        raise Doubt(f"It waits. {report.problem}.")
    source = settings.pipelines[name].from_topic
    return (
        f"{report.unread:,} records are unread in {source}, and {report.unfinished:,} in progress"
    )


async def _kafka(_: Settings, connection: Connection) -> str:
    async with connection.admin():
        return f"{connection.address} answers"


async def _topics(settings: Settings, connection: Connection) -> str:
    async with connection.admin() as admin:
        missing = topic_setup.wanted_topics(settings, connection).keys() - await admin.list_topics()
    if missing and settings.kafka.create_topics:
        raise Doubt(f"{len(missing)} do not exist yet. A worker makes them when it starts.")
    await topic_setup.prepare(settings, connection, change=False)
    if (owners := connection.topics.owners) in missing:
        raise Doubt(f"{owners} does not exist, so Carpool cannot remember who made each id.")
    return f"{connection.topics.prefix}.* are as Carpool needs them"


async def _workers(settings: Settings, connection: Connection) -> str:
    cluster, now = await read_cluster(connection), time.time()
    if not cluster.serving(now, settings.kafka.partitions):
        raise Doubt(
            "Some or all partitions have no worker. Start `carpool up` or `carpool worker`."
        )
    if cluster.policy != settings.policy().model_dump_json().encode():
        raise Doubt("They run with other settings than these. Restart them to apply these.")
    return f"{len(cluster.workers(now))} running"
