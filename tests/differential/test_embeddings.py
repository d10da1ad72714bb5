"""Whatever a provider's options mean, a caller gets the same vectors through Carpool.

Of the table in docs/guarantees.md, these differences are allowed:

- merged: where every option is known, only the vectors are compared, as usage is an estimate.
- repeat: an input that was embedded before is not billed again.
"""

import asyncio
import base64
import json
from array import array
from collections import Counter
from random import Random

from aiohttp import web

from .rig import both_sides

URL = "/v1/embeddings"
KNOWN = {"model", "input", "encoding_format", "dimensions", "user"}


def request(seed):
    chance = Random(seed)
    texts = [f"text {chance.randrange(12)}" for _ in range(chance.randint(1, 4))]
    model = chance.choice(["sim-embed", "floats-only", "ignores-the-format"])
    inputs = chance.choice(
        [texts] * 4 + [texts[0], [{"text": each} for each in texts], [[1, seed]]]
    )
    options = [
        {"encoding_format": chance.choice(["float", "base64"])},
        {"dimensions": chance.choice([2, 3])},
        {"user": "someone"},
        chance.choice([{"late_chunking": True}, {"output_dtype": "int8"}, {"flux": [seed % 2]}]),
    ]
    body = {"model": model, "input": inputs}
    for option in options:
        body |= option if chance.random() < 0.4 else {}
    return body


class Awkward:
    """Any option that Carpool cannot know makes each vector depend on the whole list."""

    def __init__(self):
        self.billed = Counter()

    async def __call__(self, call, _):
        body = json.loads(call.raw)
        as_base64 = (
            body.get("encoding_format") == "base64" and body["model"] != "ignores-the-format"
        )
        if as_base64 and body["model"] == "floats-only":
            return web.json_response({"error": {"message": "Input should be 'float'"}}, status=400)
        inputs = [body["input"]] if isinstance(body["input"], str) else body["input"]
        unknown = {name: body[name] for name in body.keys() - KNOWN}
        context, rows = [unknown, inputs] if unknown else None, []
        for index, each in enumerate(inputs):
            chance = Random(json.dumps([body["model"], each, context]))
            numbers = [chance.randint(-128, 127) for _ in range(body.get("dimensions", 4))]
            vector = array("b", numbers) if "output_dtype" in body else array("f", numbers)
            value = base64.b64encode(vector).decode() if as_base64 else vector.tolist()
            rows.append({"object": "embedding", "index": index, "embedding": value})
        self.billed["via" in call.headers] += len(inputs)
        usage = {"prompt_tokens": len(inputs), "total_tokens": len(inputs)}
        answer = {"object": "list", "data": rows, "model": body["model"], "usage": usage}
        return web.json_response(answer | ({"flux": 1} if unknown else {}))


def as_the_sdk_gives_them(seen):
    """It decodes base64, and takes numbers from a provider that ignores the format."""
    values = [row["embedding"] for row in seen.content[0]["data"]]
    return [array("f", base64.b64decode(v)).tolist() if isinstance(v, str) else v for v in values]


def is_same(body, direct, through):
    if direct.status != 200:
        # Serving what the provider would have refused is no loss to the caller.
        return through.status == 200 or through[:2] == direct[:2]
    if through.status != 200:
        return False
    if body.keys() - KNOWN:
        return json.dumps(through.content) == json.dumps(direct.content)
    return as_the_sdk_gives_them(through) == as_the_sdk_gives_them(direct)


async def test_callers_get_the_same_vectors_for_no_more_inputs_billed(kafka, provider, tmp_path):
    provider.hook, found = Awkward(), []
    async with both_sides(kafka, provider.url, tmp_path) as sides:
        for first in range(0, 400, 20):  # Many at once, so that Carpool merges them.
            bodies = [request(seed) for seed in range(first, first + 20)]
            direct = await asyncio.gather(*(sides.direct.ask(URL, each) for each in bodies))
            through = await asyncio.gather(*(sides.through.ask(URL, each) for each in bodies))
            found += [
                each for each in zip(bodies, direct, through, strict=True) if not is_same(*each)
            ]
    assert not found, "\n".join(map(str, found[:20]))
    assert 0 < provider.hook.billed[True] < provider.hook.billed[False]
