"""Carpool, its last release and its peers, each in front of the same provider, on loopback."""

import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tomli_w

from tests.rigs.cluster import CARPOOL, Cluster, eventually
from tests.upgrade.releases import VERSION

from .installs import environment, portkey, program, release
from .rig import free_port, port_of, server

DIRECT, RELEASED = "No proxy", f"Carpool {VERSION}"
_HERE = Path(__file__).parent
_CHAT, _EMBED = "sim-chat", "sim-embed"


class Front(NamedTuple):
    urls: list  # One for each replica.
    pids: list
    headers: dict
    broker: tuple = ()  # Its process, if it has one.
    folder: Path | None = None  # All that it writes.
    chat_model: str = _CHAT
    embed_model: str = _EMBED

    @property
    def all_headers(self):
        return {"Authorization": "Bearer none", "Content-Type": "application/json"} | self.headers


def command_of(name):
    """The `carpool` command of today or of the release."""
    return (release()[0], "-I", "-m", "carpool.cli") if name == RELEASED else CARPOOL


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


async def _replicas(stack, folder, name, count, command, env=lambda port: {}, cwd=None):
    ports, log = [free_port() for _ in range(count)], folder / f"{name}.log"
    started = [
        await stack.enter_async_context(server(log, port, *command(port), env=env(port), cwd=cwd))
        for port in ports
    ]
    return Front([f"http://127.0.0.1:{port}" for port in ports], [each.pid for each in started], {})


async def _direct(stack, upstream, folder, replicas, rpm):
    return Front([upstream], [], {})


async def _carpool(name, stack, upstream, folder, replicas, rpm):
    """On a new embedded broker, which its own code starts."""
    carpool, port, log = command_of(name), free_port(), folder / "broker.log"
    # The release has no password.
    flags = "--port", port, "--data-dir", folder, *(() if name == RELEASED else ["--no-auth"])
    broker = await stack.enter_async_context(server(log, port, *carpool, "broker", *flags))
    await eventually(lambda: "ready at" in log.read_text())
    cluster = Cluster(
        kafka=f"127.0.0.1:{port}",
        upstream=upstream,
        folder=folder,
        workers=replicas,
        gateways=replicas,
        processes=True,
        route={"rpm": rpm} if rpm else {},
        kafka_settings={"partitions": 16},
    )
    cluster.command = carpool
    await stack.enter_async_context(cluster)
    pids = [part.process.pid for part in cluster.gateways + cluster.workers]
    return Front([part.url for part in cluster.gateways], pids, {}, broker=(broker.pid,))


async def _ferro(stack, upstream, folder, replicas, rpm):
    assert has_only_loopback(), "Ferro listens on every interface"
    target = {"virtual_key": "openai", "models": [_CHAT, _EMBED]}
    settings = {"strategy": {"mode": "single"}, "targets": [target]}
    (config := folder / "ferro.json").write_text(json.dumps(settings))
    env = {
        "GATEWAY_CONFIG": str(config),
        "OPENAI_BASE_URL": f"{upstream}/v1",
        "OPENAI_API_KEY": "none",
        "ALLOW_UNAUTHENTICATED_PROXY": "true",
        "RATE_LIMIT_RPS": "0",  # By default, 20.
        "FERRO_MODEL_CATALOG_TIMEOUT": "0",  # It downloads no prices.
    }
    command = environment("gateways") / "ferrogw", "serve"
    return await _replicas(
        stack, folder, "ferro", replicas, lambda _: command, lambda port: env | {"PORT": str(port)}
    )


async def _tensorzero(stack, upstream, folder, replicas, rpm):
    def model(name):
        main = {"type": "openai", "model_name": name, "api_base": f"{upstream}/v1"}
        return {
            name: {"routing": ["main"], "providers": {"main": main | {"api_key_location": "none"}}}
        }

    quiet = {"disable_pseudonymous_usage_analytics": True, "observability": {"enabled": False}}
    settings = {"gateway": quiet, "models": model(_CHAT), "embedding_models": model(_EMBED)}
    (config := folder / "tensorzero.toml").write_text(tomli_w.dumps(settings))
    command = environment("gateways") / "python", "-I", _HERE / "tensorzero_gateway.py", config
    pids = [
        (await stack.enter_async_context(server(folder / "tensorzero.log", None, *command))).pid
        for _ in range(replicas)
    ]
    return Front(
        urls=[f"http://127.0.0.1:{port_of(pid)}/openai" for pid in pids],
        pids=pids,
        headers={},
        chat_model=f"tensorzero::model_name::{_CHAT}",
        embed_model=f"tensorzero::embedding_model_name::{_EMBED}",
    )


async def _litellm(stack, upstream, folder, replicas, rpm):
    def redis(port):
        return program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""

    cache = await _replicas(stack, folder, "redis", 1, redis, cwd=folder)
    route = {"api_base": f"{upstream}/v1", "api_key": "none"}
    settings = {
        "model_list": [
            {"model_name": name, "litellm_params": {"model": f"openai/{name}", **route}}
            for name in (_CHAT, _EMBED)
        ],
        "litellm_settings": {
            "cache": True,
            "cache_params": {"host": "127.0.0.1", "port": cache.urls[0].rpartition(":")[2]},
        },
    }
    (config := folder / "litellm.yaml").write_text(json.dumps(settings))
    local = "MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "POLICY_TEMPLATES"
    env = {f"LITELLM_LOCAL_{name}": "True" for name in local}
    env |= {"LITELLM_TELEMETRY_DISABLED": "True", "LITELLM_MASTER_KEY": "sk-benchmark-only"}

    def command(port):
        return (
            environment("litellm") / "litellm",
            "-c",
            config,
            "--host",
            "127.0.0.1",
            "--port",
            port,
        )

    front = await _replicas(stack, folder, "litellm", replicas, command, lambda _: env)
    key = {"Authorization": f"Bearer {env['LITELLM_MASTER_KEY']}"}
    return Front(front.urls, front.pids + cache.pids, key)


async def _portkey(stack, upstream, folder, replicas, rpm):
    def command(port):
        return (
            "node",
            "--require",
            _HERE / "loopback.cjs",
            portkey(),
            f"--port={port}",
            "--headless",
        )

    front = await _replicas(stack, folder, "portkey", replicas, command)
    headers = {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream}/v1"}
    return front._replace(headers=headers)


async def _nginx(stack, upstream, folder, replicas, rpm):
    def command(port):
        (own := folder / f"nginx-{port}").mkdir()
        template = (_HERE / "nginx.conf").read_text()
        config = template.replace("PORT", str(port)).replace("UPSTREAM", upstream.split("/")[2])
        (own / "nginx.conf").write_text(config)
        return program("nginx"), "-p", own, "-c", "nginx.conf", "-e", "stderr"

    return await _replicas(stack, folder, "nginx", replicas, command)


_FRONTS = {
    DIRECT: _direct,
    "Carpool": partial(_carpool, "Carpool"),
    RELEASED: partial(_carpool, RELEASED),
    "Ferro": _ferro,
    "TensorZero": _tensorzero,
    "LiteLLM": _litellm,
    "Portkey": _portkey,
    "nginx": _nginx,
}
NAMES = tuple(_FRONTS)
FRONTS = tuple(name for name in NAMES if name != RELEASED)


@asynccontextmanager
async def front(name, upstream, folder, replicas=1, rpm=None):
    """Only Carpool is told the quota: the others would reject at it, where they can be told."""
    (folder := folder / name.replace(" ", "-")).mkdir()
    async with AsyncExitStack() as stack:
        started = await _FRONTS[name](stack, upstream, folder, replicas, rpm)
        yield started._replace(folder=folder)
