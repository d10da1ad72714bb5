"""Asking for vectors in each way that Carpool offers, and seeing what the provider was sent."""

import asyncio
import json
import secrets
from contextlib import suppress
from dataclasses import dataclass

import pytest

from carpool.client.errors import CarpoolError
from carpool.workflows.simulator import Simulator, error_for, floats_for
from tests.rigs.cluster import CARPOOL, Cluster, eventually

EMBEDDINGS = "/v1/embeddings"
WAYS = ("openai", "gemini", "client", "kafka", "kafka-gemini")
on_the_shared_loop = pytest.mark.asyncio(loop_scope="module")


class Failed(Exception):
    def __init__(self, status):
        self.status = status


def texts(count):
    """Texts that no other test has used."""
    salt = secrets.token_hex(4)
    return [f"{salt} text {number}" for number in range(count)]


def vectors_for(inputs, dimensions=8):
    return [floats_for(each, dimensions) for each in inputs]


def gemini(inputs, model="gemini-embedding-001", **options):
    items = [{"content": {"parts": [{"text": text}]}, **options} for text in inputs]
    return f"/v1beta/models/{model}:batchEmbedContents", {"requests": items}


def jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def corpus(folder, own):
    """Write texts as JSONL. Returns that file, and a path for their vectors."""
    rows = ({"id": f"doc-{n}", "text": text} for n, text in enumerate(own))
    return write_jsonl(folder / "texts.jsonl", rows), folder / "vectors.jsonl"


def expected(own):
    """The lines that `embed` should write for a `corpus`."""
    return [{"id": f"doc-{n}", "embedding": each} for n, each in enumerate(vectors_for(own))]


def command(source, out, *more, model="sim-embed"):
    """The arguments of `carpool embed`."""
    return "embed", source, "--model", model, "--out", out, *more


def refusing(bad, status=400):
    """A provider's hook that refuses each call with one of the `bad` inputs in it."""

    async def hook(call, request):
        if any(each in bad for each in call.inputs):
            return error_for(call, status, "This input is too long.")

    return hook


@dataclass
class Rig:
    """A cluster and its simulated provider, with the ways to embed through them."""

    cluster: Cluster
    provider: Simulator
    _client: object = None

    @property
    def sent(self):
        """Every input that reached the provider, refused or not."""
        return [each for call in self.provider.calls for each in call.inputs]

    @property
    def billed(self):
        return self.provider.stats.inputs

    def hold(self):
        """Calls wait at the provider until the returned event is set."""
        release, then = asyncio.Event(), self.provider.hook

        async def hook(call, request):
            await release.wait()
            return then and await then(call, request)

        self.provider.hook = hook
        return release

    async def until_waiting(self, count):
        """Until exactly `count` requests wait in the workers' flights."""

        def waiting():
            workers = [each.parts.worker for each in self.cluster.workers]
            partitions = [each for worker in workers for each in worker.partitions.values()]
            flights = [each for own in partitions for each in own.flights.by_key.values()]
            return sum(each.count * each.inputs for each in flights if not each.plan.is_ticket)

        await eventually(lambda: waiting() == count)

    async def embed(self, inputs, way="openai", model="sim-embed"):
        """Each input's vector. Raises Failed."""
        if way == "client":
            self._client = self._client or await self.cluster.client()
            try:
                return await self._client.embed(model, inputs)
            except CarpoolError as error:
                raise Failed(error.http_status) from error
        if way.endswith("gemini"):
            url, request = gemini(inputs)
            body = await self.ask(url, request, way)
            return [row["values"] for row in body["embeddings"]]
        body = await self.ask(EMBEDDINGS, {"model": model, "input": inputs}, way)
        assert [row["index"] for row in body["data"]] == list(range(len(inputs)))
        return [row["embedding"] for row in body["data"]]

    async def ask(self, url, body, way="http"):
        if way.startswith("kafka"):
            name = secrets.token_hex(6)
            await self.cluster.produce(
                {"v": 1, "id": "r", "caller": name, "url": url, "body": body}
            )

            async def reply():
                records = await self.cluster.records(self.cluster.topics.replies("default"))
                return next((each.value for each in records if each.key == name.encode()), None)

            found = json.loads(await eventually(reply))
            status, answer = found["http_status"], found.get("body")
        else:
            response = await self.cluster.post(url, body)
            status, answer = response.status, response.json
        if status != 200:
            raise Failed(status)
        return answer

    async def interrupt(self, args, number, after_calls, meanwhile=None):
        """Signal the command while the provider holds a call, then let that call be answered."""
        release, held = asyncio.Event(), asyncio.Event()

        async def hook(call, request):
            if call.number > after_calls:
                held.set()
                await release.wait()

        self.provider.hook = hook
        process = await asyncio.create_subprocess_exec(
            *CARPOOL, *map(str, args), env=self.cluster.env, stderr=asyncio.subprocess.PIPE
        )
        try:
            await eventually(lambda: held.is_set() or process.returncode is not None)
            assert held.is_set(), await process.stderr.read()
            if meanwhile:
                await meanwhile()
            process.send_signal(number)
            _, said = await process.communicate()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            release.set()
        await self.until_waiting(0)
        return process.returncode, said.decode()

    async def purge(self, *args):
        ran = await self.cluster.cli("purge", *args, "--json")
        assert ran.code == 0, ran.err
        at = json.loads(ran.out)["at"]
        # A worker hears of it a moment later, and the gateway reads the same log.
        for part in self.cluster.workers:
            heard = part.parts.worker._control.cluster.purges
            await eventually(lambda heard=heard: any(each.at == at for each in heard.values()))
