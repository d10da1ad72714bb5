"""The worker's rules for pipelines and whole bursts, on the real core with a moved clock."""

import json

import pytest

from carpool.gateway.webhooks.hook import Hook
from carpool.schemas.events import wire
from carpool.schemas.settings.sources import MAX_BURST_EVENTS
from tests.rigs.cluster import chat
from tests.rigs.webhooks import ENVIRONMENT, hook
from tests.simulation import topic
from tests.simulation.calls import Sending
from tests.simulation.driver import Driver

JOINED = chat("{{ burst | map(attribute='text') | join(' ') }}")


@pytest.fixture(autouse=True)
def chat_answers(monkeypatch):
    def said(sending):
        choice = {"message": {"content": sending.prompt.upper()}, "finish_reason": "stop"}
        return json.dumps({"choices": [choice]})

    monkeypatch.setattr(Sending, "said", property(said))
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


class Running(Driver):
    def finish(self):
        for _ in range(8):
            self.advance(0.5)
            self.answer()
            while (worker := self.workers[-1]).callbacks:
                worker.call_back()
        assert worker.context.memory.total == 0 and not worker.partitions[0].deliveries.entities

    def crash(self):
        self.workers[-1].checkpoint()
        self.restart()

    @property
    def asked(self):
        return [call.prompt for call in self.calls]


class Piped(Running):
    """Its requests are sampled, so that no cache can stand in for the pipeline's own memory."""

    def __init__(self, **own):
        usual = {"url": "/v1/chat/completions", "into": "label"}
        usual["body"] = chat("{{ payload.text }}", temperature=1)
        super().__init__(pipelines=topic.settings(**usual | own))
        self.topic = topic.Topic(self)

    def put(self, *values, key=b"k"):
        for each in values:
            value = {"text": each} if isinstance(each, str) else each
            self.topic.add(key, value if isinstance(value, bytes | None) else wire.encode(value))
        self.topic.feed()
        self.settle()

    def redrive(self, letter):
        event = json.loads(letter.event)
        event["source"]["redrive_of"] = letter.offset
        self.write(event)
        self.finish()

    @property
    def labels(self):
        return [each and each["label"] for each in self.topic.values]


def test_a_burst_on_one_key_is_asked_once_and_a_tombstone_keeps_its_place():
    driver = Piped()
    driver.put("a", "b", None, "c", "d")
    driver.finish()
    assert (driver.asked, driver.labels) == (["d"], [None, "D"])


def test_a_tombstone_waits_for_the_call_before_it():
    driver = Piped()
    driver.put("slow")
    driver.advance(1)
    driver.put(None)
    driver.advance(10)
    assert not driver.workers[-1].callbacks
    driver.finish()
    assert driver.labels == ["SLOW", None]


def test_a_change_that_leaves_the_request_as_it_was_costs_no_call_even_after_a_crash():
    driver = Piped()
    driver.put({"text": "a", "views": 1})
    driver.finish()
    driver.crash()
    driver.advance(86_400)
    driver.put({"text": "a", "views": 2, "label": "old"})
    driver.finish()
    assert driver.asked == ["a"]
    assert driver.topic.values[-1] == {"text": "a", "views": 2, "label": "A"}


def test_an_event_log_is_asked_for_at_once_and_written_in_order():
    driver = Piped(burst="each")
    driver.put("a", "b", None, "c")
    calls = driver.workers[-1].calls
    assert driver.asked == ["a", "b", "c"]
    for call in reversed(list(calls.running)):
        calls.advance(call)
        driver.settle()
    driver.finish()
    assert driver.labels == ["A", "B", None, "C"]


@pytest.mark.parametrize("burst", ["latest", "each", "all"])
def test_records_that_are_sent_again_after_a_crash_change_nothing(burst):
    driver = Piped(burst=burst)
    for text in "ab":
        driver.put(text)
        driver.finish()
    driver.crash()
    driver.topic.position = 0
    driver.put()
    driver.finish()
    assert (driver.asked, driver.labels) == (["a", "b"], ["A", "B"])


def test_a_whole_burst_is_one_call_up_to_its_bound_or_a_tombstone():
    driver = Piped(burst="all", body=JOINED, context={"room": "{{ key }}"})
    driver.put("a", "b", None, *["x"] * MAX_BURST_EVENTS, "y")
    driver.finish()
    assert driver.asked == ["a b", " ".join("x" * MAX_BURST_EVENTS), "y"]
    assert driver.topic.values[:2] == [
        {"text": "b", "context": {"room": "k"}, "label": "A B"},
        None,
    ]


def test_the_events_of_one_record_are_filtered_and_each_is_kept():
    driver = Piped(events="payload.items", filter="payload.text != 'skip'")
    driver.put({"items": [{"text": "a"}, {"text": "skip"}, {}, {"text": "b"}]})
    driver.finish()
    assert driver.labels == ["A", "B"]
    (letter,) = driver.dead_letters()
    assert "offset 0: The payload lacks payload.text" in letter.reason.message


def test_an_entity_and_a_version_take_the_place_of_the_key_and_the_order():
    driver = Piped(entity="{{ payload.id }}", version="{{ payload.v }}")
    driver.put({"id": 1, "v": 2, "text": "new"}, key=None)
    driver.put({"id": 1, "v": 1, "text": "old"}, key=b"other")
    driver.finish()
    assert driver.labels == ["NEW"]


def test_records_with_no_key_or_with_keys_that_look_alike_are_kept_apart():
    driver = Piped()
    for text, key in zip("abcde", (None, None, b"\xff", b"\\xff", b""), strict=True):
        driver.put(text, key=key)
    driver.finish()
    assert sorted(driver.labels) == [*"ABCDE"]


def test_odd_values_are_written_as_they_came_or_dead_lettered():
    driver = Piped(burst="each", body=chat("{{ payload | string | length }}"))
    odd = [rb'{"\ud83d": NaN} ', b"\xef\xbb\xbf{}", b'"text"', b"", b"\xff"]
    odd += [b"[" * depth + b"]" * depth for depth in range(800, 1100, 10)]
    driver.put(*odd)
    driver.finish()
    starts = [each.value.partition(b'"label"')[0] for each in driver.topic.output]
    assert starts[:3] == [rb'{"\ud83d": NaN,', b"{", b'{"value":"text",']
    assert len(starts) + len(driver.dead_letters()) == len(odd)


def test_a_bad_record_takes_no_good_one_with_it():
    driver = Piped()
    driver.put("good", b"{broken", {"other": 1})
    driver.finish()
    assert (driver.labels, len(driver.dead_letters())) == (["GOOD"], 2)


@pytest.mark.parametrize("burst", ["latest", "each"])
@pytest.mark.parametrize(("later", "labels"), [((), ["A"]), ((None,), [None])])
def test_a_redriven_failure_never_follows_a_tombstone(burst, later, labels):
    driver = Piped(burst=burst)
    driver.put("a")
    driver.advance(1)
    driver.answer(fails=True)
    driver.put(*later)
    driver.finish()
    driver.redrive(*driver.dead_letters())
    assert driver.labels == labels


def test_equal_texts_of_different_keys_and_partitions_are_one_call_in_base64():
    driver = Running(partitions=4, pipelines=topic.settings())
    source = topic.Topic(driver)
    for n in range(20):
        source.add(b"%d" % n, wire.encode({"text": f"t{n % 2}"}))
    source.feed()
    driver.settle()
    driver.finish()
    assert (sorted(driver.asked), len(source.output)) == (["t0", "t1"], 20)
    assert {each.call.plan.shape for each in driver.calls} == {"packed:base64"}


def refuse(driver, code, seconds):
    for _ in range(seconds):
        driver.advance(1)
        driver.answer(fails=code)


@pytest.mark.parametrize("code", ["provider_auth", "budget_exhausted", "model_not_found"])
@pytest.mark.parametrize("burst", ["latest", "each", "all"])
def test_a_lasting_refusal_is_waited_out_with_few_calls_and_through_a_crash(code, burst):
    driver = Piped(burst=burst)
    for n in range(20):
        driver.put(f"t{n}", key=b"%d" % n)
    refuse(driver, code, seconds=20)
    assert 20 < len(driver.asked) <= 24
    driver.crash()
    refuse(driver, code, seconds=5)
    driver.advance(30 * 86_400)
    refuse(driver, code, seconds=10)
    driver.put(None, key=b"unrelated")
    driver.advance(5)
    driver.finish()
    assert sorted(filter(None, driver.labels)) == sorted(f"T{n}" for n in range(20))
    assert not driver.dead_letters()


def test_an_event_log_keeps_its_order_through_a_refusal_that_outlasts_its_deadline():
    driver = Piped(burst="each")
    driver.put("a", "b", None, "c")
    refuse(driver, "quota_exhausted", seconds=7)
    driver.advance(86_400)
    driver.crash()
    refuse(driver, "quota_exhausted", seconds=7)
    driver.advance(5)
    driver.finish()
    assert driver.labels == ["A", "B", None, "C"]


def test_a_refused_event_that_the_journal_has_no_copy_of_ends_at_its_deadline():
    driver = Piped()
    driver.put({"text": "a", "padding": "x" * 5000})
    refuse(driver, "provider_auth", seconds=2)
    driver.advance(86_400)
    driver.finish()
    (letter,) = driver.dead_letters()
    assert letter.reason.code == "expired" and "x" * 5000 in letter.event


def test_a_model_that_one_record_names_is_that_records_fault():
    driver = Piped(body=chat("{{ payload.text }}") | {"model": "{{ payload.text }}"})
    driver.put("a")
    refuse(driver, "model_not_found", seconds=2)
    assert len(driver.dead_letters()) == 1


@pytest.mark.parametrize(
    ("flows", "why"),
    [
        (["a a"], "own output"),
        (["a b", "b c", "c a"], "own output"),
        (["carpool.results b"], "from_topic is one of"),
        (["carpool.replies.other b"], "from_topic is one of"),
        (["a carpool.requests"], "to_topic is one of"),
    ],
)
def test_topics_that_would_loop_or_leak_are_refused(flows, why):
    def pipelines(flows):
        ends = (dict(zip(topic.TOPICS, each.split(), strict=True)) for each in flows)
        return {f"p{n}": topic.EMBEDDING | each for n, each in enumerate(ends)}

    Driver(pipelines=pipelines(["a b", "a c", "b c", "carpool.replies.default a"]))
    with pytest.raises(ValueError, match=why):
        Driver(pipelines=pipelines(flows))


def test_a_webhooks_burst_outlasts_a_crash_and_counts_no_redelivery():
    own = hook(entity="{{ payload.room }}", burst="all", body=JOINED, callback_url="http://h/")
    driver = Running(webhooks={"w": own | {"context": {"room": "#{{ payload.room }}"}}})
    gateway = Hook("w", driver.settings.webhooks["w"])

    def deliver(text):
        body = wire.encode({"room": "r", "text": text})
        request = gateway.request(gateway.read({"webhook-id": text}, body))
        driver.write(json.loads(wire.write_event(request.id, "webhook:w", *request.unrendered)))
        driver.advance(0.1)

    for text in "aba":
        deliver(text)
    driver.crash()
    deliver("c")
    driver.finish()
    for text in "bd":
        deliver(text)
    driver.finish()
    assert driver.asked == ["a b c", "d"]
    source = json.loads(driver.called_back[0].payload)["source"]
    assert (source["burst"], source["context"]) == ([*"abc"], {"room": "#r"})
