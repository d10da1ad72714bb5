"""What needs a cluster of its own: TLS, restarts, lost workers and other settings."""

import asyncio
import ssl

import openai
import pytest

from carpool.client import caller
from carpool.gateway import calls
from carpool.schemas.settings.environment import SetupError
from carpool.schemas.settings.models import Settings
from carpool.workflows.running.parts import serving
from carpool.workflows.simulator import answer_for
from tests.gateway.conftest import ACME, KEYS
from tests.gateway.helpers import finished, hold, hold_after, openai_sdk, text_of
from tests.rigs.cluster import CHAT, chat, eventually, said
from tests.transport.clusters.secured import certificate


@pytest.fixture
def tenants(monkeypatch):
    for name in ("acme", "bolt"):
        monkeypatch.setenv(f"TEST_KEY_{name}", KEYS[name])
    return {name: {"api_key_env": f"TEST_KEY_{name}"} for name in ("acme", "bolt")}


async def test_without_keys_the_gateway_listens_only_on_loopback(tmp_path):
    with pytest.raises(SetupError, match="api_key_env"):
        async with serving(Settings(), tmp_path, "0.0.0.0", worker=False):
            pass


async def test_tls(carpool, tenants, tmp_path):
    cert = key = certificate(tmp_path / "gateway.pem")
    cluster = await carpool(tenants=tenants, gateway={"tls_cert_file": cert, "tls_key_file": key})
    trusting = openai.DefaultAsyncHttpxClient(verify=ssl.create_default_context(cafile=cert))
    create = openai_sdk(cluster, http_client=trusting).chat.completions.create
    env = {"CARPOOL_URL": cluster.url, "CARPOOL_API_KEY": KEYS["acme"]}
    asking = "ask", "-m", "sim-chat", "--temp", "0", "a"

    assert cluster.url.startswith("https://")
    assert text_of([c async for c in await create(**chat("a"), stream=True)]) == answer_for("a")
    assert "CERTIFICATE_VERIFY_FAILED" in (await cluster.cli(*asking, env=env)).err
    trusted = await cluster.cli(*asking, env=env | {"SSL_CERT_FILE": cert})
    assert trusted.out == answer_for("a") + "\n"


async def test_state_is_served_where_allowed_or_where_a_route_has_one_tenant(
    carpool, provider, tenants, monkeypatch
):
    tenants["bolt"]["routes"] = ["shared"]
    for variable in ("OWN_KEY", "SHARED_KEY"):
        monkeypatch.setenv(variable, variable.lower())
    route = {"base_url": f"{provider.url}/v1", "api_key_env": "OWN_KEY"}
    shared = route | {"models": ["sim-*"], "allow_state": True, "api_key_env": "SHARED_KEY"}
    cluster = await carpool(tenants=tenants, routes={"shared": shared, "own": route})
    for model in ("sim-chat", "gpt-4o-mini"):
        await openai_sdk(cluster).responses.create(model=model, input="a", previous_response_id="r")

    assert [call.body["previous_response_id"] for call in provider.calls] == ["r", "r"]


async def test_keys_and_jobs_outlive_every_process(carpool, provider):
    cluster, body = await carpool(), chat("a", temperature=1)
    keyed, later = {"idempotency-key": "once"}, {"prefer": "respond-async"}
    first = await cluster.post(CHAT, body, keyed)
    done = await finished(cluster, early := await cluster.post(CHAT, body, later))
    await cluster.workers.pop().stop()
    waiting = await cluster.post(CHAT, body, later)  # Kafka alone has this one.
    await cluster.gateways.pop().stop()
    cluster.folder /= "another-disk"
    await cluster.add_worker()
    await cluster.add_gateway()

    assert (await cluster.post(CHAT, body, keyed)).body == first.body
    assert (await cluster.post(CHAT, chat("b"), keyed)).status == 422
    assert (await finished(cluster, early)).body == done.body
    assert said((await finished(cluster, waiting)).json) == provider.calls[2].text
    assert len(provider.calls) == 3


async def begin_streams(cluster, provider):
    """Sampled, so that a second attempt would say something else."""
    hold_after(provider, 2)
    create, streams = openai_sdk(cluster).chat.completions.create, []
    for headers in ({"x-carpool-share": "always"}, {"idempotency-key": "once"}):
        streams.append(await create(**chat("a", temperature=1), stream=True, extra_headers=headers))
        for _ in range(2):
            await anext(streams[-1])
    return streams


async def test_a_stream_whose_worker_is_killed_raises_and_is_never_spliced(carpool, provider):
    cluster = await carpool(workers=0, gateways=0, kafka_settings={"session_timeout_s": 3})
    worker = await cluster.add_worker(process=True)
    await cluster.add_gateway()
    streams = await begin_streams(cluster, provider)
    unstreamed = asyncio.create_task(cluster.post(CHAT, chat("b"), ACME))
    hold(provider)
    await provider.wait_for_calls(3)
    await worker.kill()
    provider.hook = None
    await cluster.add_worker()

    for stream in streams:
        with pytest.raises(openai.APIError, match="broke off"):
            await anext(stream)
    assert said((await unstreamed).json) == answer_for("b")


async def test_a_stream_raises_when_no_worker_is_left(carpool, provider, monkeypatch):
    cluster = await carpool(grace_s=0.1)
    streams = await begin_streams(cluster, provider)
    await cluster.workers.pop().stop()
    monkeypatch.setattr(caller, "NO_WORKER_S", 0.5)

    for stream in streams:
        with pytest.raises(openai.APIError, match="broke off"):
            await anext(stream)


async def test_a_stopping_gateway_lets_streams_finish_or_cuts_them_loudly(carpool, provider):
    cluster = await carpool(grace_s=0.1, gateways=0)
    await cluster.add_gateway()
    cut, _ = await begin_streams(cluster, provider)
    await cluster.gateways.pop().stop()
    with pytest.raises(openai.APIError):
        await anext(cut)

    cluster.configure(grace_s=30)
    await cluster.add_gateway()
    release = hold_after(provider, 2)
    stream = await openai_sdk(cluster).chat.completions.create(**chat("b"), stream=True)
    stopping = asyncio.create_task(cluster.gateways.pop().stop())
    await asyncio.sleep(0)
    release.set()
    assert text_of([chunk async for chunk in stream]) == answer_for("b")
    await stopping


async def test_streams_outlive_a_rolling_restart_of_their_worker(carpool, provider):
    cluster = await carpool(grace_s=60)
    streams = await begin_streams(cluster, provider)
    stopping = asyncio.create_task(cluster.workers.pop().stop())
    await cluster.add_worker()
    await cluster.balanced(1)
    provider.release.set()
    rests = [text_of([chunk async for chunk in stream]) for stream in streams]
    await stopping

    assert rests == ["".join(call.pieces()[2:]) for call in provider.calls]


async def test_a_backlog_and_a_lack_of_workers_are_503s(carpool, provider, monkeypatch):
    cluster = await carpool(worker={"memory_mb": 1}, gateway={"max_backlog": 5}, grace_s=0.1)
    hold(provider)
    bodies = [chat(f"{n} " + "x" * 100_000) for n in range(20)]
    await cluster.produce(*({"id": "r", "caller": "c", "url": CHAT, "body": b} for b in bodies))

    async def refused_as(code):
        got = await cluster.post(CHAT, chat("a"), {"x-carpool-timeout-s": "0.1"})
        return got.json["error"]["code"] == code and got

    shed = await eventually(lambda: refused_as("shed"))
    await cluster.workers.pop().stop()
    monkeypatch.setattr(calls, "NO_WORKER_S", 0.1)
    unserved = await eventually(lambda: refused_as("unavailable"))

    assert [(each.status, "retry-after" in each.headers) for each in (shed, unserved)] == [
        (503, True)
    ] * 2
