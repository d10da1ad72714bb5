"""A deployment with tenants whose keys are in files, as an operator would change it."""

import asyncio
from contextlib import asynccontextmanager

from tests.rigs.cluster import CHAT, Cluster, Process, chat, eventually


def put(path, text):
    """Replace a file in one step, as secret managers do."""
    (draft := path.with_suffix(".new")).write_text(f"{text}\n")
    draft.replace(path)
    return str(path)


def bearer(key, **headers):
    return {"authorization": f"Bearer {key}"} | headers


@asynccontextmanager
async def one_up(kafka, provider, folder, **values):
    """A cluster that is one `carpool up`, and that process. With no `kafka`, it has its own."""
    cluster = Cluster(kafka or "unused:1", provider.url, folder, workers=0, gateways=0, **values)
    if not kafka:
        del cluster.values["kafka"]["bootstrap_servers"]
        cluster.configure()
    async with cluster:
        await (up := Process()).start(cluster, "up")
        cluster.gateways.append(up)
        yield cluster, up


async def logs(part, words, times=1):
    await eventually(lambda: part.log.read_text().count(words) >= times)


async def submit(cluster, key, prompts, **fields):
    """A sampled job for each prompt. Returns their addresses."""
    headers = bearer(key, prefer="respond-async")
    bodies = (chat(prompt, temperature=1, **fields) for prompt in prompts)
    accepted = await asyncio.gather(*(cluster.post(CHAT, body, headers) for body in bodies))
    assert {each.status for each in accepted} == {202}
    return [each.json["url"] for each in accepted]


async def outcomes(cluster, key, jobs):
    """The response to each job's last poll, once all have ended."""

    async def outcome(job):
        while (polled := await cluster.get(job, bearer(key))).status == 202:
            await asyncio.sleep(0.2)
        return polled

    return await asyncio.gather(*map(outcome, jobs))


def held(provider):
    """The provider answers nothing until the event that this returns is set."""
    release = asyncio.Event()

    async def hook(*_):
        await release.wait()

    provider.hook = hook
    return release


def prompts_of(provider):
    chats = [call.body for call in provider.calls if "messages" in call.body]
    return [body["messages"][0]["content"] for body in chats]
