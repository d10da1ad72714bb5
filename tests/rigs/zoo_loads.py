"""What is asked of the zoo's providers, and the direct client that Carpool is compared with.

A front is a function `ask(body)` that tells whether the request was answered.
"""

import asyncio
import math
import random
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from tests.rigs.zoo import Bucket, FixedWindow, Slots, TokensUpFront, Unlimited, Work

LEARNING_S = 60
OUTPUT_CAP = 1000
_numbers = count()


class Scenario(NamedTuple):
    provider: Callable  # Makes it, given a seed.
    limits: dict  # What an operator who knows the provider would set.
    callers: int = 40


def scenarios(per_s=4, slots=8, latency_s=0.5, phase_s=20, jitter_s=0):
    """The whole zoo. Rates are near `per_s` calls a second.

    Where no burst is allowed, a call may come `jitter_s` early.
    """
    rpm, latency = 60 * per_s, {"latency_s": (latency_s / 2, latency_s * 2)}
    bucket = partial(Bucket, per_s=per_s, burst=max(2, per_s), **latency)
    window = partial(FixedWindow, limit=round(rpm), phase_s=phase_s, **latency)
    # So that it answers about as many calls a second as the others do.
    work_s = slots / per_s
    by_slots = partial(Slots, slots=slots, latency_s=(work_s / 2, work_s * 2))
    tpm, crowd = rpm * OUTPUT_CAP, max(40, 5 * slots)
    return {
        "token bucket": Scenario(bucket, {"rpm": rpm}),
        "60 s window, headers": Scenario(partial(window, headers=True), {"rpm": rpm}),
        "60 s window, Retry-After": Scenario(window, {"rpm": rpm}),
        "60 s window, no headers": Scenario(partial(window, hints=False), {"rpm": rpm}),
        "no burst": Scenario(partial(bucket, burst=1 + jitter_s * per_s), {"rpm": rpm}),
        "tokens up front": Scenario(
            partial(TokensUpFront, per_s=tpm / 60, burst=tpm, **latency), {"tpm": tpm}
        ),
        "429 past N at once": Scenario(
            partial(by_slots, queues=False), {"max_concurrency": slots}, crowd
        ),
        "silent queue": Scenario(partial(by_slots, queues=True), {"max_concurrency": slots}, crowd),
        "no limit, 0.2 to 60 s": Scenario(partial(Unlimited, latency_s=(0.2, 60)), {}, 100),
        "another program": Scenario(
            partial(bucket, per_s=1.5 * per_s, burst=3 * per_s + 2, rival_per_s=per_s / 2),
            {"rpm": rpm},
        ),
        "limit halves": Scenario(
            partial(bucket, per_s=2 * per_s, burst=2 * per_s, halves_at=LEARNING_S + 60),
            {"rpm": 2 * rpm},
        ),
    }


def question():
    messages = [{"role": "user", "content": f"Question {next(_numbers)}"}]
    return {"messages": messages, "max_tokens": OUTPUT_CAP}


def work_in(body):
    if "input" in body:
        texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
        return Work(inputs=len(texts), prompt_tokens=sum(len(text) // 4 for text in texts))
    return Work(output_cap=body.get("max_tokens", 0))


def _now():
    return asyncio.get_running_loop().time()


async def keep_busy(ask, provider, *, callers, length_s, learning_s=LEARNING_S):
    """Each caller asks again once it is answered. Returns the figures after the learning."""
    failures, (start, end) = 0, provider.span(learning_s, length_s)

    async def caller():
        nonlocal failures
        while True:
            if not await ask(question()):
                failures += 1

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(caller()) for _ in range(callers)]
        while provider.began is None:
            await asyncio.sleep(0.1)
        await asyncio.sleep(provider.began + end - _now())
        for task in tasks:
            task.cancel()
    return {
        "used %": round(
            100 * provider.served(start, end) / provider.capacity(start, end, callers), 1
        ),
        "429s %": round(100 * provider.refused_part(start, end), 1),
        "failures": failures,
    }


def told_the_limit(send, provider):
    """A front that calls `send` directly, within the limit that the provider has at each moment."""
    places = asyncio.Semaphore(getattr(provider, "slots", 10**6))
    turn, next_at = asyncio.Lock(), -math.inf

    async def wait_for_turn(body):
        nonlocal next_at
        async with turn:
            await asyncio.sleep(max(0, next_at - _now()))
            at = _now() - provider.began if provider.began else 0
            # A little under the limit, or the network's jitter would bring calls too close.
            gap_s = provider.cost(work_in(body)) / provider.allowed_per_s(at) / 0.98
            next_at = max(next_at, _now() - 0.005) + gap_s

    async def ask(body):
        async with places:
            for _ in range(100):
                if hasattr(provider, "allowed_per_s"):
                    await wait_for_turn(body)
                if await send(body):
                    return True
        return False

    return ask


def growing(parallel, *, base_s=0.05, input_s=0.01):
    """An embeddings provider whose time grows with the batch. `parallel` is None for no limit."""
    times = {"latency_s": (base_s, base_s), "input_s": input_s}
    return Slots(slots=parallel, queues=True, **times) if parallel else Unlimited(**times)


async def embed_rounds(ask, *, clients, size, rounds):
    """The seconds until each client has had so many requests answered, one after another."""

    async def client():
        for _ in range(rounds):
            await asyncio.sleep(random.uniform(0, 0.005))
            assert await ask({"input": [f"Text number {next(_numbers)}" for _ in range(size)]})

    began = _now()
    await asyncio.gather(*(client() for _ in range(clients)))
    return _now() - began
