"""Carpool and its peers, each in front of the same provider and all on loopback.

The peers are installed once, from their registries, into the user's cache folder.
"""

import json
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from tests.rigs.cluster import Cluster

from .rig import free_port, server

HOME = user_cache_path("carpool") / "peers"
_HERE = Path(__file__).parent
_LITELLM = "litellm[proxy]==1.108.22"
_EMBEDDERS = "lm-deluge==0.0.168", "baseten-performance-client==0.1.16", "numpy", "pyarrow"
# With a newer node-server, Portkey fails streams and embeddings.
_PORTKEY = {
    "dependencies": {"@portkey-ai/gateway": "1.15.2"},
    "overrides": {"@hono/node-server": "1.13.8"},
}


class Front(NamedTuple):
    urls: list  # One for each replica.
    pids: list
    headers: dict


def install():
    """Needs npm and micromamba on the PATH."""
    HOME.mkdir(parents=True, exist_ok=True)
    if not (HOME / "bin/bin/wrk").exists():
        programs = "nginx", "redis-server", "wrk"
        _run("micromamba", "create", "-qy", "-p", HOME / "bin", "-c", "conda-forge", *programs)
    if not (HOME / "litellm/bin/litellm").exists():
        _run(sys.executable, "-m", "venv", HOME / "litellm")
        _run(HOME / "litellm/bin/pip", "install", "--quiet", _LITELLM)
    if not (HOME / "node_modules/@portkey-ai").exists():
        (HOME / "package.json").write_text(json.dumps(_PORTKEY))
        _run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--silent")


def embedders_python():
    """The interpreter for `embedders.py`."""
    folder = HOME / "embedders"
    if not any(folder.glob("lib/*/site-packages/lm_deluge")):
        HOME.mkdir(parents=True, exist_ok=True)
        _run(sys.executable, "-m", "venv", folder)
        _run(folder / "bin/pip", "install", "--quiet", *_EMBEDDERS)
    return folder / "bin/python"


def _run(*command):
    subprocess.run(command, check=True, cwd=HOME)


def program(name):
    return next((HOME / "bin").glob(f"*bin/{name}"))


async def _replicas(stack, folder, name, count, command, **options):
    ports = [free_port() for _ in range(count)]
    log = folder / f"{name}.log"
    started = [
        await stack.enter_async_context(server(log, port, *command(port), **options))
        for port in ports
    ]
    return Front([f"http://127.0.0.1:{port}" for port in ports], [each.pid for each in started], {})


async def _direct(stack, kafka, upstream, folder, replicas, rpm):
    return Front([upstream], [], {})


async def _carpool(stack, kafka, upstream, folder, replicas, rpm):
    cluster = Cluster(
        kafka=kafka,
        upstream=upstream,
        folder=folder,
        workers=replicas,
        gateways=replicas,
        processes=True,
        route={"rpm": rpm} if rpm else {},
        kafka_settings={"partitions": 16},
    )
    await stack.enter_async_context(cluster)
    pids = [part.process.pid for part in cluster.gateways + cluster.workers]
    return Front([part.url for part in cluster.gateways], pids, {})


async def _litellm(stack, kafka, upstream, folder, replicas, rpm):
    def redis(port):
        return program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""

    cache = await _replicas(stack, folder, "redis", 1, redis, cwd=folder)
    route = {"api_base": f"{upstream}/v1", "api_key": "none"}
    settings = {
        "model_list": [
            {"model_name": name, "litellm_params": {"model": f"openai/{name}", **route}}
            for name in ("sim-chat", "sim-embed")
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
        return HOME / "litellm/bin/litellm", "-c", config, "--host", "127.0.0.1", "--port", port

    front = await _replicas(stack, folder, "litellm", replicas, command, env=env)
    key = {"Authorization": f"Bearer {env['LITELLM_MASTER_KEY']}"}
    return Front(front.urls, front.pids + cache.pids, key)


async def _portkey(stack, kafka, upstream, folder, replicas, rpm):
    def command(port):
        start = HOME / "node_modules/@portkey-ai/gateway/build/start-server.js"
        return "node", "--require", _HERE / "loopback.cjs", start, f"--port={port}", "--headless"

    front = await _replicas(stack, folder, "portkey", replicas, command)
    headers = {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream}/v1"}
    return front._replace(headers=headers)


async def _nginx(stack, kafka, upstream, folder, replicas, rpm):
    def command(port):
        (own := folder / f"nginx-{port}").mkdir()
        template = (_HERE / "nginx.conf").read_text()
        config = template.replace("PORT", str(port)).replace("UPSTREAM", upstream.split("/")[2])
        (own / "nginx.conf").write_text(config)
        return program("nginx"), "-p", own, "-c", "nginx.conf", "-e", "stderr"

    return await _replicas(stack, folder, "nginx", replicas, command)


FRONTS = {
    "No proxy": _direct,
    "Carpool": _carpool,
    "LiteLLM": _litellm,
    "Portkey": _portkey,
    "nginx": _nginx,
}


@asynccontextmanager
async def front(name, kafka, upstream, folder, replicas=1, rpm=None):
    """Only Carpool is told the quota: the others would reject at it, where they can be told."""
    install()
    async with AsyncExitStack() as stack:
        yield await FRONTS[name](stack, kafka, upstream, folder, replicas, rpm)
