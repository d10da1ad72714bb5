"""What the crash and move tests have in common."""

import asyncio
import json

from carpool.transport.reader import Reader
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, chat, eventually, said

RESPONSES = "/v1/responses"


class Gate:
    """A hook that holds every call whose prompt begins with "slow", until it is opened."""

    def __init__(self, provider):
        self._provider, self._open = provider, asyncio.Event()
        self.open = self._open.set

    async def __call__(self, call, request):
        if call.prompt.startswith("slow"):
            await self._open.wait()

    def calls(self, prompt):
        return sum(call.prompt == prompt for call in self._provider.calls)

    async def holds(self, *prompts, times=1):
        """Wait until the provider has been called so many `times` with each prompt."""
        await eventually(lambda: all(self.calls(prompt) >= times for prompt in prompts))


def event(id, prompt, **options):
    return {"v": 1, "id": id, "caller": "test", "url": CHAT, "body": chat(prompt)} | options


def acting(prompt):
    """A body for /v1/responses that changes state at the provider."""
    return {"model": "sim-chat", "input": prompt, "conversation": "conv_1"}


def answers(reply, prompt):
    """Whether the reply is the simulator's answer to this prompt."""
    return reply["status"] == "ok" and said(reply["body"]) == answer_for(prompt)


async def finals(cluster, count):
    """The first final reply to each request, once this many have one."""

    async def enough():
        replies = [each for each in await cluster.replies() if each["status"] != "part"]
        first = {each["id"]: each for each in reversed(replies)}
        return len(first) >= count and first

    return await eventually(enough)


def streamed_text(body):
    events = [line[6:] for line in body.decode().splitlines() if line.startswith("data: {")]
    choices = [choice for each in events for choice in json.loads(each).get("choices", ())]
    return "".join(choice["delta"].get("content") or "" for choice in choices)


async def all_committed(cluster):
    """Wait until no request would be read again: what is unfinished is only in the table."""

    async def done():
        numbers = range(cluster.settings.kafka.partitions)
        ends = await reader.ends(cluster.topics.requests, numbers)
        offsets = await admin.list_consumer_group_offsets(cluster.topics.group)
        committed = {place.partition: at.offset for place, at in offsets.items()}
        return all(committed.get(number, 0) >= end for number, end in ends.items())

    async with cluster.connection.admin() as admin, Reader(cluster.connection) as reader:
        await eventually(done)


async def group(cluster):
    """The group's state, and its members' ids."""
    async with cluster.connection.admin() as admin:
        (response,) = await admin.describe_consumer_groups([cluster.topics.group])
    _, _, state, _, _, members, *_ = response.groups[0]
    return state, {member[0] for member in members}
