import asyncio
import time

import pytest

from carpool.client.history import Filter, History, look_up
from carpool.schemas.planning.embeddings import read_input_id
from tests.workflows.history.mixed import MARKUP, SECRET_WORD, SECRETS, TRACE, lines

pytestmark = pytest.mark.asyncio(loop_scope="package")


async def found(run, **wanted):
    history = History(run.cluster.connection, Filter(**wanted))
    return [record async for records in history.scan() for record in records]


async def ids(run, **wanted):
    return {each.id for record in await found(run, **wanted) for each in record.requests}


async def story(run, name):
    return await look_up(run.cluster.connection, Filter(id=run.got[name].id))


async def test_every_request_is_found_once(run):
    ran = await run.cluster.cli("audit", "--json")

    outcomes = [each for record in lines(ran) for each in record["requests"]]
    callers = [(id, result) for caller, id, result, *_ in outcomes if caller[:8] != "carpool:"]
    assert len(callers) == len(set(callers))
    sent = {got.id for got in run.got.values()} | set(run.more_ids)
    assert {read_input_id(id)[0] for id, _ in callers} == sent


async def test_calls_and_tokens_are_those_that_the_provider_counted(run):
    (totals,) = lines(await run.cluster.cli("audit", "--summary", "--json"))

    stats = run.provider.stats
    assert (totals["calls"], totals["throttled"]) == (stats.calls, 1)
    assert totals["tokens_in"] == stats.prompt_tokens
    assert totals["tokens_out"] == stats.completion_tokens
    assert totals["requests"] == sum(totals["outcomes"].values())


async def test_savings_are_the_calls_that_repeats_did_not_make(run):
    (first,) = await story(run, "held 0")
    ran = await run.cluster.cli(
        "audit", "--fingerprint", first.fingerprint[:12], "--summary", "--json"
    )

    (totals,) = lines(ran)
    assert totals["outcomes"] == {"called": 1, "joined": 2, "cached": 2, "expired": 1}
    assert (totals["calls"], totals["avoided_calls"]) == (1, 4)
    assert totals["avoided_tokens"] == 4 * (totals["tokens_in"] + totals["tokens_out"]) > 0
    assert totals["usd"] == pytest.approx((first.tokens_in * 100 + first.tokens_out * 300) / 1e6)
    assert totals["avoided_usd"] == pytest.approx(4 * totals["usd"])


async def test_the_audit_holds_no_prompt_answer_or_key(run):
    stored = await run.cluster.records(run.cluster.topics.audit)

    text = b"".join((record.key or b"") + record.value for record in stored).decode()
    assert len(stored) > 30
    for secret in (SECRET_WORD, "Not JSON", "éé", *SECRETS.values()):
        assert secret not in text


async def test_a_traceparent_reaches_the_audit_and_the_provider(run):
    (record,) = await story(run, "traced")

    assert record.requests[0].traceparent == TRACE
    traced = [
        call.prompt for call in run.provider.calls if call.headers.get("traceparent") == TRACE
    ]
    assert traced == [f"{SECRET_WORD} traced"]


async def test_a_flight_tells_of_its_attempts_and_its_waiters(run):
    (throttled,), (violates,) = await story(run, "throttled"), await story(run, "violates")
    left, flight = await story(run, "expired")

    assert [(each.status, each.result) for each in throttled.attempts] == [
        (429, "throttled"),
        (200, "answered"),
    ]
    assert throttled.retries == 1 and throttled.attempts[1].waited_s > 0
    assert [each.result for each in violates.attempts] == ["violated", "answered"]
    assert violates.validation == "passed"
    assert (left.error.code, left.flight) == ("expired", flight.flight)
    assert (flight.joined, flight.fan_out, flight.action) == (4, 3, "cached")
    assert (flight.tenant, flight.model, flight.route) == ("acme", "sim-chat", "main")
    assert flight.fingerprint_version == 1 and flight.token_estimate > 0
    assert [(each.id, each.key_name) for each in flight.left] == [
        (run.got["expired"].id, "default")
    ]


@pytest.mark.parametrize("name", ["job", "webhook", "keyed", "plain inputs"])
async def test_a_tickets_story_goes_on_to_the_call_that_its_child_made(run, name):
    records = await story(run, name)

    assert "ticket" in [record.kind for record in records]
    assert [each.status for record in records for each in record.attempts] == [200]


async def test_filters(run):
    def named(*names):
        return {run.got[name].id for name in names}

    assert await ids(run, tenant="globex") == named("other tenant")
    assert await ids(run, caller=MARKUP) == {"plain"}
    assert await ids(run, caller="prod*") == {"plain repeat", "plain inputs", "plain input"}
    assert await ids(run, caller="prod") == set()
    assert await ids(run, id="plain") == {"plain"}
    assert await ids(run, id=run.got["inputs"].id) == {
        f"{run.got['inputs'].id}#{n}/3" for n in range(3)
    }
    assert await ids(run, results=frozenset({"expired"})) == named("expired")
    failed = named("refused", "invalid", "invalid gemini", "broken", "always violates") | {
        f"{run.got['bad input'].id}#1/2"
    }
    assert await ids(run, results=frozenset({"error"})) == failed

    (second,) = await story(run, "sampled 1")
    place = {"partition": second.partition, "offsets": range(o := second.requests[0].offset, o + 1)}
    assert await ids(run, **place) == named("sampled 1")
    same = {"fingerprint": second.fingerprint}
    assert await ids(run, **same, since=second.at) == named("sampled 1", "sampled 2")
    assert await ids(run, **same, until=second.at) == named("sampled 0")
    assert await ids(run, since=time.time()) == set()


async def test_tables_for_people_keep_a_callers_text_as_text(run):
    table, latest, told, missing = await asyncio.gather(
        run.cluster.cli("audit", "--since", "1h", "--tenant", "acme", "--limit", 500),
        run.cluster.cli("audit", "--outcome", "Called,joined", "--limit", 2),
        run.cluster.cli("audit", "--id", run.got["throttled"].id),
        run.cluster.cli("audit", "--id", "never sent"),
    )

    assert "[red]<b>\\x1b[31m\\u202ecaller" in table.out and "\x1b" not in table.out
    assert run.got["repeat"].id in table.out and "carpool:" not in table.out
    rows, totals = latest.out.split("\n\n")
    assert len(rows.splitlines()) == 3 and totals.startswith("Requests") and "Saved" in totals
    assert "throttled on main, HTTP 429" in told.out and "answered on main, HTTP 200" in told.out
    assert missing.code == 1 and "No request with this id" in missing.err
