"""A provider that behaves as each generated case says, and the comparison of its two sides."""

import gzip
import re
from random import Random

from aiohttp import web

from tests.rigs.cluster import CHAT, chat

from .generated import generate, on_the_wire
from .rig import Bill


def routes_to(provider):
    return {
        "main": {"base_url": f"{provider.url}/v1", "max_attempts": 2},
        "gemini": {"base_url": provider.url, "kind": "gemini", "max_attempts": 2},
    }


async def assert_no_differences(provider, sides, seeds):
    provider.hook = scripted = Scripted()
    found = []
    for case in map(generate, seeds):
        scripted.cases[case.name] = case
        about = f"{case.name} {case.url} {case.stream=} {case.traits}"
        found += [f"{about}: {each}" async for each in differences(case, sides, scripted.bill)]
    assert not found, "\n".join(map(ascii, found[:40]))


class Scripted:
    def __init__(self):
        self.cases, self.bill = {}, Bill()

    async def __call__(self, call, request):
        name = re.search(rb"case-\d+-end", call.raw)
        if name is None:
            return None
        case = self.cases[name[0].decode()]
        serial = self.bill.add(call) if case.status == 200 else 0
        chance = Random(f"{case.name} {serial}")
        data = on_the_wire(case, serial, chance)
        streamed = case.stream and case.status == 200
        headers = {"content-type": "text/event-stream" if streamed else "application/json"}
        headers["content-type"] += chance.choice(["", "; charset=utf-8"])
        headers["x-request-id"] = f"req-{case.name}-{serial}"
        if chance.random() < 0.2:
            data, headers["content-encoding"] = gzip.compress(data), "gzip"
        response = web.StreamResponse(status=case.status, headers=headers)
        await response.prepare(request)
        while data:
            size = chance.choice([1, 7, 60, 5000])
            await response.write(data[:size])
            data = data[size:]
        return response


async def differences(case, sides, bill):
    async def twice(sdk):
        seen = []
        for _ in range(2):
            seen.append(await sdk.ask(case.url, case.body, stream=case.stream))
            if case.status != 200:
                await prove_the_route(sdk, case, len(seen))
        return seen

    direct, through = await twice(sides.direct), await twice(sides.through)
    if through[0] != direct[0]:
        yield f"got {through[0]}, not {direct[0]}"
    elif through[1] != direct[1] and not (case.complete and through[1] == direct[0]):
        yield f"a repeat got {through[1]}, not {direct[1]}"
    if bill["through", case.name] > bill["direct", case.name]:
        yield f"{bill['through', case.name]} paid calls"


async def prove_the_route(sdk, case, number):
    prompt = f"Still there after {case.name[5:]} {number}?"
    url, body = CHAT, chat(prompt)
    if "gemini" in case.url:
        url = case.url.partition(":")[0] + ":generateContent"
        body = {"contents": [{"parts": [{"text": prompt}]}]}
    assert (await sdk.ask(url, body)).status == 200, f"after {case}"
