"""What a front costs when nothing can be shared: unique requests, streams, and an agent's turns.

Every front runs throughout, and they take turns within each round, so that they meet the same
machine. CPU is that of all of a front's processes, its broker's too.
"""

import asyncio
import json
import statistics
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NamedTuple

import aiohttp
import orjson

from tests.rigs.cluster import CHAT, said

from . import peers, report, rig
from .chat_provider import CHUNKS_PER_S, answer_to
from .prose import prose
from .wrk import Load, wrk

FRONTS = (peers.DIRECT, "Carpool", peers.RELEASED, "Ferro", "TensorZero")
_ROUNDS = 5
_CORPUS_BYTES = 8_000_000
_STREAMS, _STREAM_S = 200, 2
_AGENTS, _TURNS, _HISTORY, _MESSAGE_BYTES = 4, 20, 180, 2000
_WARM_UP = 4  # Times a round's length. Java compiles what is hot only after a while.
_SETTLE_S = 0.5


class Work(NamedTuple):
    """What a front was given in one round."""

    count: int
    seconds: float
    p50_ms: float


class Meter:
    """What a front has used so far."""

    def __init__(self, front):
        self._front, self._largest = front, defaultdict(int)

    def read(self):
        """CPU seconds, bytes of data, and bytes of log output."""
        front, folder = self._front, self._front.folder
        # Each file counts at its largest: Kafka deletes segments, and SQLite empties its log.
        # Kafka's own indexes are left out, since they are mostly holes.
        for path in (*folder.glob("kafka/topics/*/*.log*"), *folder.glob("index/**/*")):
            with suppress(FileNotFoundError):
                name = str(path).removesuffix(".deleted")
                self._largest[name] = max(self._largest[name], path.stat().st_size)
        logs = (*folder.glob("*.log"), *folder.glob("kafka/*.log"))
        logged = sum(path.stat().st_size for path in logs)
        return rig.cpu_s(*front.pids, *front.broker), sum(self._largest.values()), logged


async def _requests(load, seconds, front, name, scale):
    result = await wrk(front, load, name, max(1, round(seconds * scale)))
    assert result["count"] and not result["errors"], result
    return Work(result["count"], result["seconds"], result["p50"])


def _session(front):
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=front.all_headers)


async def _streams(upstream, front, name, scale):
    """The delay is from the provider's writing a chunk to the caller's reading it."""
    tokens = round(CHUNKS_PER_S * _STREAM_S * max(0.25, min(1, scale)))
    prompts = [prose(f"{name} {number}", 500) for number in range(_STREAMS)]

    async def read(number, prompt):
        await asyncio.sleep(number / _STREAMS / 4)  # Real streams do not beat in time.
        body = {"model": front.chat_model, "messages": [{"role": "user", "content": prompt}]}
        body |= {"stream": True, "max_completion_tokens": tokens}
        async with session.post(front.urls[0] + CHAT, json=body) as response:
            assert response.status == 200, await response.text()
            return [(time.monotonic(), part) async for part in response.content.iter_any()]

    async with _session(front) as session:
        began = time.perf_counter()
        streams = await asyncio.gather(*(read(*each) for each in enumerate(prompts)))
        took_s = time.perf_counter() - began
        async with session.get(f"{upstream}/_sent") as response:
            sent = await response.json()
    delays = []
    for prompt, parts in zip(prompts, streams, strict=True):
        times, pieces = zip(*_tokens(parts), strict=True)
        assert "".join(pieces) == answer_to(prompt, tokens)
        delays += (got - left for got, left in zip(times, sent[prompt], strict=True))
    return Work(len(delays), took_s, 1000 * statistics.median(delays))


def _tokens(parts):
    """Each piece of a stream's text, after the time when its event was whole."""
    rest = b""
    for at, part in parts:
        *events, rest = (rest + part).split(b"\n\n")
        for event in events:
            if event.startswith(b"data: {"):
                for choice in orjson.loads(event.removeprefix(b"data: "))["choices"]:
                    if piece := choice["delta"].get("content"):
                        yield at, piece


async def _agents(front, name, scale):
    """Each sends all of its history on every turn, with the last answer and a tool's output."""
    turns, waits = max(2, round(_TURNS * min(1, scale))), []

    def script(number):
        texts = [prose(f"{name} {number} {n}", _MESSAGE_BYTES) for n in range(_HISTORY + turns)]
        roles = ("user", "assistant") * (_HISTORY // 2)
        history = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        return history, texts[_HISTORY:]

    async def agent(history, outputs):
        for output in outputs:
            history.append({"role": "user", "content": output})
            body = orjson.dumps({"model": front.chat_model, "messages": history})
            asked = time.perf_counter()
            async with session.post(front.urls[0] + CHAT, data=body) as response:
                assert response.status == 200, await response.text()
                answer = said(json.loads(await response.read()))
            waits.append(time.perf_counter() - asked)
            assert answer == answer_to(output)
            history.append({"role": "assistant", "content": answer})

    scripts = [script(number) for number in range(_AGENTS)]
    async with _session(front) as session:
        began = time.perf_counter()
        await asyncio.gather(*(agent(*each) for each in scripts))
        return Work(len(waits), time.perf_counter() - began, 1000 * statistics.median(waits))


def _workloads(upstream, corpus):
    """Each with the unit that its costs are counted in."""
    workloads = {}
    for suffix, connections, seconds in (("", 64, 2), (", one connection", 1, 1)):
        for name, sampled in (("sampled", True), ("temperature 0", False)):
            load = Load(name + suffix, connections=connections, sampled=sampled, corpus=corpus)
            workloads[load.name] = "request", partial(_requests, load, seconds)
    return workloads | {
        "agent, 400 KB": ("request", _agents),
        f"{_STREAMS} streams": ("chunk", partial(_streams, upstream)),
    }


def _figures(unit, work, used, direct):
    cpu_s, data, logged = (each / work.count for each in used)
    return {
        "per s": round(work.count / work.seconds),
        "p50 ms": round(work.p50_ms, 2),
        "added ms": direct and round(work.p50_ms - direct.p50_ms, 2),
        f"CPU µs a {unit}": round(1e6 * cpu_s),
        f"disk bytes a {unit}": round(data),
        f"log bytes a {unit}": round(logged),
    }


async def run(kafka, folder, seed, scale=1, *, fronts=FRONTS):
    port, rounds = rig.free_port(), defaultdict(list)
    upstream, corpus = f"http://127.0.0.1:{port}", folder / "prompts.txt"
    corpus.write_text(prose(seed, _CORPUS_BYTES))
    workloads = _workloads(upstream, corpus)
    async with AsyncExitStack() as stack:
        provider = sys.executable, "-m", "benchmarks.chat_provider", port
        await stack.enter_async_context(rig.server(folder / "provider.log", port, *provider))
        started = {
            name: await stack.enter_async_context(peers.front(name, upstream, folder))
            for name in fronts
        }
        meters = {name: Meter(front) for name, front in started.items()}
        for front in started.values():
            for index, (_, drive) in enumerate(workloads.values() if front.pids else ()):
                await drive(front, f"{seed}{index}-warm", scale * (1 if index else _WARM_UP))
        for number in range(max(2, round(_ROUNDS * scale))):
            for index, (workload, (unit, drive)) in enumerate(workloads.items()):
                direct = None
                for name, front in started.items():
                    before = meters[name].read()
                    work = await drive(front, f"{seed}{index}{number}", scale)
                    if front.pids:  # What was in flight ends, and is charged to this round.
                        await asyncio.sleep(_SETTLE_S)
                    used = [
                        now - then for now, then in zip(meters[name].read(), before, strict=True)
                    ]
                    rounds[workload, name].append(_figures(unit, work, used, direct))
                    direct = work if name == peers.DIRECT else direct
    return [
        {"workload": workload, "front": name} | report.over_rounds(figures)
        for (workload, name), figures in rounds.items()
    ]
