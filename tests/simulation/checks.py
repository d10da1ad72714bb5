"""What must hold at the end of any story."""

import json
from collections import Counter, defaultdict

from carpool.cli.simulator import floats_for

from .calls import DIMENSIONS, prompt_of

# Two clocks' skew, and the millisecond of a timestamp.
_SLACK_S = 0.61


def check(story):
    requests = [each for each in story.sent if "source" not in each.event]
    for sent in requests:
        assert sent.reply, f"no final reply to {_name(sent)}"
        _check_replies(story, sent)
    _check_draws(story, [each for each in requests if not each.reply.error])
    _check_webhooks(story)
    _check_audit(story)
    _check_nothing_is_left(story)


def _name(sent):
    return str(sent.event).replace("x" * 5000, "...")


def _check_replies(story, sent):
    deadline, body = sent.at + sent.event["timeout_s"], sent.event["body"]
    # A job that is submitted again is the same job, and may have expired already.
    same = [each for each in story.sent if _job(each) == _job(sent)] if _job(sent) else [sent]
    soonest = min(each.at + each.event["timeout_s"] for each in same)
    for at, reply in sent.replies:
        assert reply.status != "ok" or at < deadline + _SLACK_S, f"late: {_name(sent)}"
        assert reply.status != "expired" or at > soonest - _SLACK_S, f"early: {_name(sent)}"
    if error := sent.reply.error:
        allowed = {
            "expired": soonest < sent.at + 1000,
            "cancelled": sent in story.cancelled,
            "outcome_unknown": "conversation" in body and story.happened,
            "idempotency_conflict": _key(sent),
            "stream_broken": story.happened,
        }
        assert allowed.get(error.code, error.code in ("shed", "provider_error")), (
            f"{error.code}: {_name(sent)}"
        )
    elif sent.event["url"] == "/v1/embeddings":
        wanted = [floats_for(f"{sent.tenant} {text}", DIMENSIONS) for text in body["input"]]
        assert [row["embedding"] for row in sent.answer["data"]] == wanted
    else:
        assert (sent.answer["tenant"], sent.answer["prompt"]) == (sent.tenant, prompt_of(body))


def _job(sent):
    return "job" in sent.event and (sent.tenant, sent.event["job"])


def _key(sent):
    return sent.event.get("idempotency_key") or sent.event.get("job")


def _check_draws(story, answered):
    owners, draws = defaultdict(set), defaultdict(set)
    for sent in answered:
        if sent.event["body"].get("temperature") == 1:
            owner = sent.tenant, _key(sent) or sent.event["id"]
            owners[sent.answer["call"]].add(owner)
            draws[owner].add(sent.answer["call"])
    assert all(len(each) == 1 for each in owners.values()), "a sampled answer was shared"
    if not story.happened & {"freeze", "crash"}:
        assert all(len(each) == 1 for each in draws.values()), "one key got two answers"
    acts = Counter(c.prompt for c in story.driver.calls if c and c.prompt.startswith("act"))
    assert max(acts.values(), default=1) == 1, f"a state-changing call was repeated: {acts}"


def _check_webhooks(story):
    latest, delivered = {}, defaultdict(list)
    hooks = {each.event["id"]: each.event for each in story.sent if "source" in each.event}
    for source in (event["source"] for event in hooks.values()):
        latest[source["entity"]] = max(latest.get(source["entity"], 0), source["version"])
    for callback in story.driver.called_back:
        result = json.loads(callback.payload)
        delivered[result["source"]["entity"]].append(result["source"]["version"])
        if result["status"] == "ok":
            assert result["body"]["prompt"] == prompt_of(hooks[result["id"]]["body"])
    assert {entity: max(versions) for entity, versions in delivered.items()} == latest
    if "freeze" not in story.happened:
        assert all(versions == sorted(versions) for versions in delivered.values()), delivered


def _check_audit(story):
    records = story.driver.audit()
    audited = {(r.tenant, each.caller, each.id) for r in records for each in r.requests}
    for sent in story.sent:
        identity = sent.tenant, sent.event["caller"], sent.event["id"]
        assert identity in audited, f"not in the audit: {_name(sent)}"


def _check_nothing_is_left(story):
    for worker in story.driver.workers:
        assert worker.world.memory.total == 0
        for partition in worker.partitions.values():
            assert not partition.flights.by_key and not partition.flights.waiting
    # A replaced worker may write rows of finished work, which the next owner clears away.
    if "freeze" not in story.happened:
        assert not any(map(story.driver.log.table, story.driver.numbers))
