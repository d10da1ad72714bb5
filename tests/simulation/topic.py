"""A pipeline's source topic and its feeder, and what must hold of its output."""

import json

from carpool.schemas.dialects.embedding import pack
from carpool.schemas.events.records import Made
from carpool.schemas.events.topics import partition_of
from carpool.schemas.sources.carried import Origin
from carpool.schemas.sources.topic import TopicRenderer
from tests.rigs.pipelines import EMBEDDING, Versions

TOPICS = {"from_topic": "in", "to_topic": "out"}


def settings(**own):
    return {"docs": TOPICS | EMBEDDING | own}


class Topic:
    def __init__(self, driver):
        self._driver, pipeline = driver, driver.settings.pipelines["docs"]
        self.records, self.position = [], 0
        self.versions = Versions(
            lambda text, numbers: pack(numbers) == driver.model(f"{pipeline.tenant} {text}")
        )

    def add(self, key, value, headers=()):
        at_ms = int(self._driver.now * 1000)
        self.records.append(Made(0, len(self.records), at_ms, key, value, headers))

    def feed(self, count=None):
        driver = self._driver
        renderer = TopicRenderer("docs", driver.settings.pipelines["docs"])
        for record in self.records[self.position :][:count]:
            self.position += 1
            for event in renderer.events(Origin.of("in", record), record.value):
                options, value = renderer.encode(event)
                key = driver.planner.resolve_options(options).ticket
                home = partition_of(key, len(driver.numbers))
                driver.log.append(driver.topics.requests, home, None, value, int(driver.now * 1000))

    @property
    def output(self):
        outputs = [each.output for each in self._driver.called_back if each.output]
        return [Made(0, 0, 0, o.origin.key, o.value, o.origin.headers) for o in outputs]

    @property
    def values(self):
        return [each.value and json.loads(each.value) for each in self.output]

    def check(self, happened):
        versions, output = self.versions, self.output
        assert not versions.wrong(output)
        if happened & {"loss", "bug"}:
            return
        assert not versions.out_of_order(output), versions.out_of_order(output)
        letters = [each for each in self._driver.dead_letters() if each.kind == "pipeline"]
        failed = {json.loads(each.event)["body"]["origin"]["offset"] for each in letters}
        written = versions.numbers(output)
        keeps_each = self._driver.settings.pipelines["docs"].burst == "each"
        for record in self.records:
            number = int(dict(record.headers)["n"])
            is_due = keeps_each or number == len(versions.sent[record.key]) - 1
            assert not is_due or number in written[record.key] or record.offset in failed, record
