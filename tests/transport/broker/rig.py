"""`carpool up` on its own broker, and what a power cut does to that broker's files."""

import json
import os
import signal
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
import tomli_w

from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, chat, eventually, said
from tests.rigs.commands import running
from tests.rigs.webhooks import ENVIRONMENT, hook, signed


def write_settings(home, provider, receiver=None):
    callback = {"callback_url": receiver.url} if receiver else {}
    settings = {
        "grace_s": 1,
        "routes": {"main": {"base_url": f"{provider.url}/v1"}},
        "kafka": {"partitions": 2, "session_timeout_s": 2},
        "webhooks": {"w": hook(**callback)},
    }
    (home / "carpool.toml").write_text(tomli_w.dumps(settings))


class Up:
    def __init__(self, command, http):
        self.command, self.http = command, http
        self.processes = [psutil.Process(command.process.pid)]
        self.processes += self.processes[0].children(recursive=True)
        (self.java,) = (each for each in self.processes if each.name() == "java")

    async def submit(self, prompt):
        """The job's URL, or None if it was refused."""
        later = {"prefer": "respond-async"}
        async with self.http.post(CHAT, data=json.dumps(chat(prompt)), headers=later) as response:
            return (await response.json())["url"] if response.status == 202 else None

    async def deliver(self, text):
        body = json.dumps({"text": text}).encode()
        headers = signed("standard", body, text)
        async with self.http.post("/webhooks/w", data=body, headers=headers) as response:
            assert response.status == 202

    async def has_answered(self, job, prompt):
        async def ended():
            async with self.http.get(job) as response:
                return response.status not in (202, 503) and (
                    response.status,
                    await response.json(),
                )

        status, body = await eventually(ended)
        assert status == 200, body
        return said(body) == answer_for(prompt)

    async def kill(self):
        for each in self.processes:
            with suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGKILL)
        await eventually(lambda: has_ended(self.java))


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


@asynccontextmanager
async def up(*args):
    async with running("up", "--port", 0, *args, env=ENVIRONMENT) as command:
        url = (await command.says(r"ready at (\S+)"))[1]
        async with aiohttp.ClientSession(url) as http:
            yield Up(command, http)


def sizes(topics):
    return {segment: segment.stat().st_size for segment in topics.glob("*/*.log")}


def cut_back(topics, to_sizes):
    """Every topic loses what it gained, except those that the broker syncs at each write."""
    for segment in sizes(topics):
        topic = segment.parent.name.rpartition("-")[0]
        if not topic.endswith((".redo", ".journal", "__cluster_metadata")):
            os.truncate(segment, to_sizes.get(segment, 0))
