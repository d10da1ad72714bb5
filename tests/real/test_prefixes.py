"""Each of llama.cpp's slots has a cache of its own, so a document's questions go one by one."""

import asyncio
import random

import aiohttp
import pytest

from tests.rigs.cluster import CHAT, Cluster

from .conftest import CHAT_MODEL, llama_server

pytestmark = pytest.mark.real

_WORDS = ("house", "river", "green", "market", "winter", "letter", "garden", "window", "the", "and")


def work(seed):
    """Six documents of about 630 tokens with eight questions each, in one message."""
    documents = [" ".join(random.Random(f"{seed} {n}").choices(_WORDS, k=600)) for n in range(6)]
    asked = [f"Question {n}: how often is {_WORDS[n]} named?" for n in range(8)]
    return [f"{text}\n\n{question}" for text in documents for question in asked]


async def evaluated(http, url, prompts):
    """The prompt tokens that the server had to read, when these were sent at once."""

    async def ask(prompt):
        body = {
            "model": CHAT_MODEL,
            "max_tokens": 4,
            "messages": [{"role": "user", "content": prompt}],
        }
        async with http.post(url + CHAT, json=body) as response:
            return (await response.json())["timings"]["prompt_n"]

    return sum(await asyncio.gather(*map(ask, prompts)))


@pytest.mark.timeout(900)
async def test_a_document_is_read_about_once(kafka, tmp_path):
    timeout = aiohttp.ClientTimeout(total=600)
    with llama_server(CHAT_MODEL, tmp_path, "--ctx-size", "4096", slots=4) as url:
        async with (
            aiohttp.ClientSession(timeout=timeout) as http,
            Cluster(kafka, url, tmp_path, workers=2) as cluster,
        ):
            ideal = sum([await evaluated(http, url, [each]) for each in work("ideal")])
            at_once = await evaluated(http, url, work("at once"))
            through = [await evaluated(http, cluster.url, work(seed)) for seed in "ab"]
    print(f"Ideal {ideal}, at once {at_once}, through Carpool {through}")
    assert through[0] <= at_once
    assert through[1] <= 1.3 * ideal
