"""Kafka goes away. Callers are told quickly, and everything comes back unaided."""

import asyncio
import os
import signal

import pytest

from carpool.transport.broker import Broker
from carpool.workflows.simulator import answer_for
from tests.chaos.brokers import free_ports
from tests.rigs.cluster import CHAT, Cluster, chat, eventually, said


@pytest.fixture
def broker(tmp_path):
    (broker := Broker(tmp_path / "kafka", *free_ports(1), brief=True)).start()
    yield broker
    broker.stop(grace_s=0)


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_an_outage_is_reported_and_outlived(broker, provider, gate, tmp_path, harm):
    async def is_ready(part):
        async with cluster.http.get(f"{part.url}/readyz") as response:
            return response.status == 200

    async def is_unready(part):
        return not await is_ready(part)

    async with Cluster(
        broker.address, provider.url, tmp_path, workers=2, processes=True
    ) as cluster:
        waiting = asyncio.create_task(cluster.post(CHAT, chat("slow")))
        await gate.holds("slow")

        os.kill(broker.pid, harm)
        refused = await asyncio.wait_for(cluster.post(CHAT, chat("during")), 15)
        assert (refused.status, refused.json["error"]["code"]) == (503, "unavailable")
        assert "Kafka" in refused.json["error"]["message"]
        assert "retry-after" in refused.headers
        for part in (*cluster.gateways, *cluster.workers):
            await eventually(lambda part=part: is_unready(part))
        gate.open()  # Its answer has nowhere to go yet.
        await asyncio.sleep(20)  # Longer than a session, and than a request to Kafka may take.

        if harm == signal.SIGKILL:
            await asyncio.to_thread(broker.start)
        else:
            os.kill(broker.pid, signal.SIGCONT)
        assert said((await waiting).json) == answer_for("slow")
        for part in (*cluster.gateways, *cluster.workers):
            await eventually(lambda part=part: is_ready(part))
        after = await asyncio.gather(*(cluster.post(CHAT, chat(f"after {n}")) for n in range(20)))
        assert [said(each.json) for each in after] == [answer_for(f"after {n}") for n in range(20)]

        os.kill(broker.pid, harm)
        parts = (*cluster.gateways, *cluster.workers)
        codes = await asyncio.wait_for(asyncio.gather(*(part.stop() for part in parts)), 40)
        logs = [part.log.read_text() for part in parts]
        assert codes == [0, 0, 0], logs
        assert not any("Traceback" in log for log in logs), logs
