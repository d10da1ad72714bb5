"""The official SDKs pointed at a cluster, and providers that wait to be told to go on."""

import asyncio
import re
import subprocess
from pathlib import Path

import anthropic
import openai
from google import genai

from carpool.schemas.events.wire import TICKET
from carpool.workflows.simulator import send_frames, stream_frames
from tests.gateway.conftest import ACME, KEYS
from tests.rigs.cluster import eventually

ROOT = Path(__file__).parents[2]
FLASH = "gemini-3.5-flash"


def closed_with(cluster, sdk):
    """The SDK, which will be closed when the cluster is."""
    # An SDK left to the garbage collector closes descriptors that other sockets have by then.
    cluster._stack.push_async_exit(sdk)
    return sdk


def openai_sdk(cluster, gateway=0, key=KEYS["acme"], **options):
    """OpenAI's SDK on one of the gateways. `gateway` wraps around, so any index will do."""
    url = cluster.gateways[gateway % len(cluster.gateways)].url
    return closed_with(cluster, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, **options))


def anthropic_sdk(cluster, gateway=0, key=KEYS["acme"], **options):
    url = cluster.gateways[gateway % len(cluster.gateways)].url
    return closed_with(cluster, anthropic.AsyncAnthropic(base_url=url, api_key=key, **options))


def gemini_sdk(cluster, key=KEYS["acme"], **options):
    """Google's SDK on the first gateway. `options` are its `http_options`."""
    sdk = genai.Client(api_key=key, http_options={"base_url": cluster.url, **options})
    cluster._stack.callback(sdk.close)
    return closed_with(cluster, sdk.aio)


def text_of(chunks):
    """The text of a streamed chat completion."""
    return "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)


def hold(sim):
    """Calls wait until the returned event is set."""
    release = sim.release = asyncio.Event()

    async def hook(call, request):
        await release.wait()

    sim.hook = hook
    return release


def hold_after(sim, count, frames_of=stream_frames):
    """Streams pause after `count` frames until the returned event is set."""
    release = sim.release = asyncio.Event()

    async def hook(call, request):
        frames = frames_of(call)
        response = await send_frames(call, request, frames[:count])
        await release.wait()
        await response.write(b"".join(frames[count:]))
        return response

    sim.hook = hook
    return release


def answer_with(sim, make):
    """The provider answers each call with the response `make(call)`."""

    async def hook(call, request):
        return make(call)

    sim.hook = hook


def stream_with(sim, frames_of):
    """The provider streams `frames_of(call)` for each call, without a pause."""
    hold_after(sim, count=0, frames_of=frames_of).set()


def waiters(cluster):
    """How many requests wait on the cluster's first worker, which must be inline."""
    partitions = cluster.workers[0].parts.worker.partitions.values()
    callers = [caller for each in partitions for _, caller, _ in each.flights.waiting]
    return sum(1 for caller in callers if caller and not caller.startswith(TICKET))


async def finished(cluster, job, gateway=0):
    """Poll a job until it has an outcome."""

    async def poll():
        got = await cluster.get(job.headers["location"], ACME, gateway)
        return got.status != 202 and got

    return await eventually(poll)


def code_in(page, language):
    """The code blocks in this language on a page of the docs."""
    text = (ROOT / "docs" / f"{page}.md").read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks


async def output_of(*command, **options):
    """What a command prints. It must succeed."""
    ran = await asyncio.to_thread(
        subprocess.run,
        command,
        check=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )
    return ran.stdout
