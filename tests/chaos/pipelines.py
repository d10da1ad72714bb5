"""Keys that keep changing in the source topics of two pipelines, and the verdict on the output."""

import asyncio
import json
import time
from base64 import b64decode

from tests.chaos.checker import EXCUSES
from tests.chaos.stage import TENANTS
from tests.rigs.pipelines import EMBEDDING, Piped, Versions

KIND = "pipeline"
_KEYS, _PER_S = 200, 50


class Changes:
    """One tenant's pipeline, on a stage that has not started."""

    def __init__(self, stage, checker, random, *, tenant, burst):
        self._checker, self._random, self._keeps_each = checker, random, burst == "each"
        self._piped = Piped(stage, tenant).configure(tenant=tenant, burst=burst, **EMBEDDING)
        self._versions, self._stage, self._tenant = Versions(), stage, tenant
        self._names = {}  # By key and number: how often Kafka had lost records before it.

    @classmethod
    def on(cls, stage, checker, random):
        pairs = zip(TENANTS, ("latest", "each"), strict=True)
        return [cls(stage, checker, random, tenant=name, burst=burst) for name, burst in pairs]

    async def create(self):
        await self._piped.create()

    async def run(self):
        while True:
            key = f"k{self._random.randrange(_KEYS)}"
            text = None if self._random.random() < 0.1 else f"{self._tenant} {len(self._names)}"
            key, value, headers = self._versions.next(key, text)
            self._piped.send(key, value, headers)
            if text:
                self._checker.asked(self._tenant, text)
            self._names[key, int(headers[0][1])] = self._checker.losses
            self._checker.requests[KIND] += 1
            await asyncio.sleep(1 / _PER_S)

    async def judge(self, patience_s):
        """Once every event that is due has its record or its dead letter, or they stop coming."""
        checker, versions = self._checker, self._versions
        await self._piped.flush()
        fewest, since = None, time.monotonic()
        while time.monotonic() - since < patience_s:
            records = await self._piped.output()
            if not (missing := await self._missing(versions.numbers(records))):
                break
            if len(missing) != fewest:
                fewest, since = len(missing), time.monotonic()
            await asyncio.sleep(1)
        checker.waiting.update(f"{KIND} {self._tenant} {each}" for each in missing)
        # Once Kafka has lost the marks, a key's old events can be written again.
        disorder = [] if checker.losses else versions.out_of_order(records)
        for why in versions.wrong(records) + disorder:
            checker.wrong(f"{KIND} {self._tenant}", why)

    async def _missing(self, written):
        failed = await self._failed()
        return [
            (key, number)
            for (key, number), losses in self._names.items()
            if (self._keeps_each or number == len(self._versions.sent[key]) - 1)
            and number not in written[key]
            and (key, number) not in failed
            and losses == self._checker.losses
        ]

    async def _failed(self):
        failed = set()
        for letter in await self._stage.events(self._stage.topics.dead_letters):
            is_ours = f'"pipeline:{self._tenant}"' in letter.get("event", "")
            if is_ours and letter["reason"]["code"] in (*EXCUSES, "internal"):
                origin = json.loads(letter["event"])["body"]["origin"]
                failed.add((b64decode(origin["key"]), int(b64decode(origin["headers"][0][1]))))
        return failed
