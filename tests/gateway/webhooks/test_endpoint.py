"""Deliveries through two gateways, Kafka and a worker, to the provider and the receiver."""

import asyncio
import json
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import pytest_asyncio
from standardwebhooks import Webhook

from carpool.workflows.simulator import Simulator, answer_for, error_for
from tests.rigs.cluster import CHAT, Cluster, chat, eventually, said
from tests.rigs.webhooks import SCHEMES, SECRET, Receiver, burst, deliver, hook, outcomes, prebuilt

pytestmark = pytest.mark.asyncio(loop_scope="module")

# Long enough for a burst to stay one burst on a busy machine.
LATEST = {"entity": "{{ payload.id }}", "quiet_ms": 2500, "max_wait_ms": 60_000}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(kafka, tmp_path_factory, hook_secrets):
    async with Simulator() as provider, Receiver() as receiver:
        told = {"callback_url": f"{receiver.url}/done"}
        webhooks = {name: hook(**options, **told) for name, options in SCHEMES.items()} | {
            "replayed": hook(scheme="github", **told),
            "picky": hook(scheme="github", filter="payload.action == 'opened'", **told),
            "strict": hook(events="payload.events", body=chat("{{ payload.issue.body }}"), **told),
            "five": hook(scheme="github", **LATEST, **told),
            "flood": hook(**LATEST, version="{{ payload.at }}", **told),
            "silent": hook(),
            "large": hook(**told),
            "failing": hook(**told),
            "vectors": hook(
                url="/v1/embeddings",
                body={"model": "sim-embed", "input": ["{{ payload.a }}", "{{ payload.b }}"]},
                **told,
            ),
            "hanging": hook(callback_url=f"{receiver.url}/hang"),
            "beside": hook(**told),
            "moved": hook(callback_url=f"{receiver.url}/moved", callback_retry_s=0.1),
        }
        folder = tmp_path_factory.mktemp("webhooks")
        async with Cluster(kafka, provider.url, folder, gateways=2, webhooks=webhooks) as cluster:
            yield SimpleNamespace(cluster=cluster, provider=provider, receiver=receiver)


@pytest.fixture
def world(shared):
    shared.provider.reset()
    shared.provider.hook = None
    return shared.cluster, shared.provider, shared.receiver


async def letters(cluster, webhook, at_least=1):
    async def enough():
        found = await cluster.events(cluster.topics.dead_letters)
        own = [each for each in found if each["waiters"][0][0] == f"webhook:{webhook}"]
        return len(own) >= at_least and own

    return await eventually(enough)


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_delivery_and_its_redelivery_cost_one_call_and_one_callback(world, scheme):
    cluster, provider, receiver = world
    payload = {"id": "d1", "text": f"from {scheme}"}
    for gateway in range(2):
        response = await deliver(cluster, scheme, "d1", payload, gateway)
        assert (response.status, response.json["accepted"]) == (202, 1)

    ended = await outcomes(cluster, scheme, 2)
    (callback,) = await receiver.has(1, scheme)
    assert sorted(result for _, result in ended) == ["called", "duplicate"]
    assert [call.body for call in provider.calls] == [chat(f"from {scheme}")]
    assert callback.said == answer_for(f"from {scheme}")
    assert callback.reply in await cluster.replies()
    assert scheme == "hmac" or callback.reply["source"]["delivery"] == "d1"
    assert all(
        SECRET.encode() not in r.value for r in await cluster.records(cluster.topics.requests)
    )


async def test_an_unsigned_id_neither_revives_a_replay_nor_hides_a_real_event(world):
    cluster, provider, receiver = world
    for id, text in (("1", "captured"), ("2", "captured"), ("2", "real"), ("1", "also real")):
        await deliver(cluster, "replayed", id, {"text": text})

    ended = await outcomes(cluster, "replayed", 4)
    assert sorted(result for _, result in ended) == ["called"] * 3 + ["duplicate"]
    callbacks = await receiver.has(3, "replayed")
    assert (
        len({each.id for each in callbacks}) == len({each.reply["id"] for each in callbacks}) == 3
    )
    assert sorted(call.prompt for call in provider.calls) == ["also real", "captured", "real"]


async def test_pings_and_filtered_events_are_ignored_and_forms_are_read(world):
    cluster, provider, receiver = world
    ping = {"x-github-event": "ping"}
    for payload, headers in (
        ({"action": "opened", "text": "ping"}, ping),
        (b"", None),
        ({"action": "closed"}, None),
        ([], None),
    ):
        response = await deliver(cluster, "picky", "p", payload, headers=headers)
        assert (response.status, response.json["accepted"]) == (200, 0)
    assert (await deliver(cluster, "picky", "p", b'{"cut": ')).status == 400

    form = urlencode({"payload": json.dumps({"action": "opened", "text": "a form & é"})}).encode()
    headers = {"content-type": "application/x-www-form-urlencoded", "x-github-event": "issues"}
    await deliver(cluster, "picky", "f", form, headers=headers)
    (callback,) = await receiver.has(1, "picky")
    assert callback.reply["source"]["event"] == "issues"
    assert [call.prompt for call in provider.calls] == ["a form & é"]


async def test_an_endpoint_challenge_is_answered(world):
    response = await world[0].post("/webhooks/standard", b"", {"webhook-challenge": "abc"})
    assert response.status == 204
    answer = response.headers["webhook-challenge-response"]
    Webhook(SECRET).verify_endpoint_verification_response("abc", answer)


async def test_an_event_that_lacks_a_field_is_dead_lettered_and_its_neighbours_are_not(world):
    cluster, provider, receiver = world
    events = [{"issue": {"body": "first"}}, {"issue": {"title": "x"}}, {"issue": {"body": "last"}}]
    response = await deliver(cluster, "strict", "m", {"events": events})
    assert (response.status, response.json["accepted"]) == (202, 2)
    assert (await deliver(cluster, "strict", "n", {"rows": []})).status == 202

    one, whole = await letters(cluster, "strict", 2)
    assert "payload.issue.body" in one["reason"]["message"]
    assert response.json["dead_lettered"] == [one["reason"]["message"]]
    assert (json.loads(one["event"]), one["waiters"][0][1]) == (events[1], "m#1")
    assert "payload.events" in whole["reason"]["message"]
    told = {each.reply["source"]["delivery"]: each.said for each in await receiver.has(2, "strict")}
    assert told == {"m#0": answer_for("first"), "m#2": answer_for("last")}
    assert ("m#1", "error") in await outcomes(cluster, "strict", 4)
    assert provider.stats.calls == 2


async def test_a_payload_is_never_redriven_as_a_request_event(world):
    cluster, provider, _ = world
    forged = {"id": "x", "caller": "c", "url": CHAT, "body": chat("From a payload")}
    await deliver(cluster, "strict", "forged", {"events": [forged]})
    ran = await cluster.cli("dlq", "redrive", "--all", "--code", "invalid_request")
    assert "webhook's payload" in ran.out + ran.err
    assert "From a payload" not in [call.prompt for call in provider.calls]


async def test_too_many_events_are_refused_whole(world):
    response = await deliver(world[0], "silent", "many", [{"text": "x"}] * 10_001)
    assert (response.status, "10,000" in response.json["error"]["message"]) == (413, True)


async def test_202_does_not_wait_for_the_provider_and_equal_requests_share_its_call(world):
    cluster, provider, _ = world
    release = asyncio.Event()

    async def hold(call, request):
        await release.wait()

    provider.hook = hold
    for number in range(6):
        response = await deliver(cluster, "silent", f"s{number}", {"text": "same"}, number)
        assert response.status == 202
    await provider.wait_for_calls(1, 60)
    release.set()

    await outcomes(cluster, "silent", 6)
    replies = [each for each in await cluster.replies() if each["caller"] == "webhook:silent"]
    assert {each["source"]["delivery"]: said(each["body"]) for each in replies} == {
        f"s{number}": answer_for("same") for number in range(6)
    }
    assert provider.stats.calls == 1


async def test_five_events_for_one_entity_and_a_redelivery_make_one_call_on_the_last(world):
    cluster, provider, receiver = world
    for number in (1, 2, 3, 4, 5, 2):
        await deliver(cluster, "five", str(number), {"id": 7, "text": f"edit {number}"}, number)

    ended = [result for _, result in await outcomes(cluster, "five", 6)]
    assert sorted(ended) == ["called", "duplicate"] + ["superseded"] * 4
    assert [call.prompt for call in provider.calls] == ["edit 5"]
    (callback,) = await receiver.has(1, "five")
    assert callback.reply["source"].items() >= {"delivery": "5", "entity": "7"}.items()


@pytest.mark.long
async def test_ten_thousand_deliveries_for_a_hundred_entities_make_a_hundred_calls(world):
    cluster, provider, receiver = world
    # Connections race, so each entity's events arrive out of order. Every tenth comes twice.
    requests = [
        prebuilt("flood", "standard", f"{id}.{at}", {"id": id, "at": at, "text": f"{id} at {at}"})
        for id in range(100)
        for at in (*range(90), *range(0, 90, 9))
    ]
    acks = await burst([each.url for each in cluster.gateways], requests)
    assert [each.status for each in acks.values()] == [202] * 10_000

    callbacks = await receiver.has(100, "flood")
    ended = [result for _, result in await outcomes(cluster, "flood", 10_000)]
    counts = [ended.count(each) for each in ("called", "superseded", "duplicate")]
    assert counts == [100, 8900, 1000]
    last = {str(id): f"{id} at 89" for id in range(100)}
    assert sorted(call.prompt for call in provider.calls) == sorted(last.values())
    assert len(receiver.taken("flood")) == 100
    assert {each.reply["source"]["entity"]: each.said for each in callbacks} == {
        id: answer_for(prompt) for id, prompt in last.items()
    }


async def test_a_delivery_and_a_result_larger_than_a_kafka_record_get_through(world):
    cluster, provider, receiver = world

    async def echo(call, request):
        call.text = call.prompt

    provider.hook, text = echo, "é large " * 200_000
    await deliver(cluster, "large", "big", {"text": text})
    (callback,) = await receiver.has(1, "large")
    assert callback.said == text


async def test_any_api_can_be_asked(world):
    cluster, _, receiver = world
    await deliver(cluster, "vectors", "v", {"a": "title", "b": "body"})
    (callback,) = await receiver.has(1, "vectors")
    assert [row["index"] for row in callback.reply["body"]["data"]] == [0, 1]


async def test_a_providers_refusal_is_called_back_dead_lettered_and_redriven(world):
    cluster, provider, receiver = world

    async def refuse(call, request):
        return error_for(call, 400, "Too long")

    provider.hook = refuse
    await deliver(cluster, "failing", "f", {"text": "refused"})
    (callback,) = await receiver.has(1, "failing")
    assert (callback.reply["status"], callback.reply["http_status"]) == ("error", 400)
    assert [each["kind"] for each in await letters(cluster, "failing")] == ["webhook"]

    provider.hook = None
    ran = await cluster.cli("dlq", "redrive", "--all", "--code", callback.reply["error"]["code"])
    assert ran.code == 0, ran.err
    assert (await receiver.has(2, "failing"))[1].said == answer_for("refused")


async def test_a_redirect_is_not_followed_and_the_callback_ends_as_a_dead_letter(world):
    cluster, _, receiver = world
    await deliver(cluster, "moved", "m", {"text": "x", "callback_url": f"{receiver.url}/payload"})
    (letter,) = await letters(cluster, "moved")
    assert (letter["kind"], "HTTP 307" in letter["reason"]["message"]) == ("callback", True)
    assert {each.path for each in receiver.tries} <= {"/done", "/moved"}


async def test_a_receiver_that_hangs_holds_up_nothing_else(world):
    cluster, _, receiver = world
    await deliver(cluster, "hanging", "h", [{"text": f"hang {n}"} for n in range(150)])
    await outcomes(cluster, "hanging", 150)
    await eventually(lambda: receiver.hanging >= 64)

    await deliver(cluster, "beside", "b", {"text": "beside"})
    assert (await receiver.has(1, "beside"))[0].said == answer_for("beside")
    assert (await cluster.post("/v1/chat/completions", chat("plain"))).status == 200
