"""Seeded stories in which a model keeps changing, amid moves, crashes, failures and withdrawals."""

import random

import pytest

from carpool.schemas.dialects.embedding import unpack
from carpool.workflows.simulator import vector_for
from tests.simulation.driver import Driver

TEXTS, CACHE_TTL_S = "abcdefgh", 120
# A vector is stored a step after it is answered, and a short step takes this long.
STEP_S = 3


class Story:
    def __init__(self, seed):
        self.chance, self.driver = random.Random(seed), Driver(partitions=3)
        self.changes, self.sent = [], []
        self.driver.model = lambda text: self.vector(text, version=len(self.changes))

    def vector(self, text, *, version):
        return vector_for(f"{version} {text}", 32)

    def column(self):
        texts, timeout_s = self.chance.sample(TEXTS, 5), self.chance.choice([2, 3000, 3000])
        self.sent.append(self.driver.write_column(texts, timeout_s=timeout_s))

    def alone(self):
        body = {"model": "m", "input": [self.chance.choice(TEXTS)]}
        event = {"url": "/v1/embeddings", "timeout_s": self.chance.choice([2, 3000]), "body": body}
        self.sent.append(self.driver.write(event))

    def cancel(self):
        for sent in self.chance.sample(self.sent, min(1, len(self.sent))):
            self.driver.write({"kind": "cancel", "id": sent.event["id"]}, self.chance.randrange(3))

    def end_one_attempt(self):
        calls = self.chance.choice(self.driver.workers).calls
        for sending in self.chance.sample(calls.running, min(1, len(calls.running))):
            if self.chance.random() < 0.2:
                calls.retry(sending)
            else:
                calls.advance(sending, fails=self.chance.random() < 0.15)

    def wait(self):
        self.driver.advance(self.chance.choice([STEP_S, STEP_S, CACHE_TTL_S + 10]))

    def change_model(self):
        self.changes.append(self.driver.now)

    def run(self):
        driver = self.driver
        steps = {self.column: 30, self.alone: 12, self.cancel: 5, self.end_one_attempt: 15}
        steps |= {self.wait: 8, self.change_model: 3, driver.settle: 18, driver.answer: 4}
        steps |= {driver.move: 3, driver.restart: 2}
        for step in self.chance.choices(list(steps), list(steps.values()), k=60):
            for worker in driver.workers:
                worker.tick()
            driver.now += 0.01
            step()
        for _ in range(12):
            driver.answer()
            driver.advance(20)


@pytest.mark.parametrize("seed", range(100))
def test_everyone_is_answered_and_nobody_by_a_model_that_was_long_gone(seed):
    (story := Story(seed)).run()
    for sent in story.sent:
        assert sent.reply is not None
        if sent.reply.error:
            continue
        oldest = sum(at < sent.at - CACHE_TTL_S - STEP_S for at in story.changes)
        versions = range(oldest, len(story.changes) + 1)
        for text, row in zip(sent.event["body"]["input"], sent.answer["data"], strict=True):
            allowed = [unpack(story.vector(f"default {text}", version=n)) for n in versions]
            assert row["embedding"] in allowed
