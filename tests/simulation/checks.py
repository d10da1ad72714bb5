"""What must hold at the end of any story."""

import json
from collections import Counter, defaultdict

from carpool.workflows.simulator import floats_for

from .calls import DIMENSIONS, prompt_of

# Two clocks' skew, and the millisecond of a timestamp.
_SLACK_S = 0.61


def check(story):
    requests = [each for each in story.sent if "source" not in each.event]
    for sent in requests:
        assert sent.reply or _may_be_lost(story, sent), f"no final reply to {_name(sent)}"
        if sent.reply:
            _check_replies(story, sent)
    _check_draws(story, [each for each in requests if each.reply and not each.reply.error])
    _check_webhooks(story)
    _check_last_state(story)
    _check_audit(story)
    _check_nothing_is_left(story)


def _may_be_lost(story, sent):
    """Only with its own record, and only if that was written before the loss."""
    return sent in story.exposed and _lost(story, "requests")


def _lost(story, *topics):
    return any(f"loss of carpool.{topic}" in story.happened for topic in topics)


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
            "lost": _may_be_lost(story, sent),
            "internal": "bug" in story.happened,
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
    if not story.happened & {"freeze", "crash", "loss"}:
        assert all(len(each) == 1 for each in draws.values()), "one key got two answers"
    acts = Counter(c.prompt for c in story.driver.calls if c and c.prompt.startswith("act"))
    # Nothing can guard a call once Kafka has lost every record that says it was made.
    forgotten = story.exposed if _lost(story, "journal", "results.kept") else ()
    excused = [each.event["body"].get("input") for each in forgotten]
    assert not [prompt for prompt, count in acts.items() if count > 1 and prompt not in excused], (
        f"a state-changing call was repeated: {acts}"
    )


def _results(story, webhook):
    results = (json.loads(each.payload) for each in story.driver.called_back if each.payload)
    return [each for each in results if each["source"]["webhook"] == webhook]


def _check_webhooks(story):
    due, delivered = {}, defaultdict(list)
    hooks = {
        each.event["id"]: each for each in story.sent if each.event["caller"] == "webhook:hook"
    }
    for sent in hooks.values():
        source = sent.event["source"]
        if not _may_be_lost(story, sent) and not _failed_by_a_bug(story, sent):
            due[source["entity"]] = max(due.get(source["entity"], 0), source["version"])
    for result in _results(story, "hook"):
        delivered[result["source"]["entity"]].append(result["source"]["version"])
        if result["status"] == "ok":
            assert result["body"]["prompt"] == prompt_of(hooks[result["id"]].event["body"])
    for entity, version in due.items():
        own = [each for each in hooks.values() if each.event["source"]["entity"] == entity]
        # A later event takes the place of those before it, and may then fail or be lost itself.
        later = [each for each in own if each.event["source"]["version"] >= version]
        excused = any(_failed_by_a_bug(story, each) or _may_be_lost(story, each) for each in later)
        assert max(delivered[entity], default=-1) >= version or excused, (entity, delivered)
    if not story.happened & {"freeze", "loss"}:
        assert all(versions == sorted(versions) for versions in delivered.values()), delivered


def _failed_by_a_bug(story, sent):
    letters = (each for each in story.driver.dead_letters() if each.reason.code == "internal")
    failed = any(f'"{sent.event["id"]}"' in each.event for each in letters)
    return failed or ("bug" in story.happened and _lost(story, "dead-letters"))


def _check_last_state(story):
    results = _results(story, "home")
    for result in results:
        assert result["status"] != "ok" or result["body"]["prompt"][:4] == result["id"]
    events = [each for each in story.sent if each.event["caller"] == "webhook:home"]
    if events and events[-1] not in story.exposed and not _failed_by_a_bug(story, events[-1]):
        last = results[-1]
        if "freeze" in story.happened:  # A worker that wakes may deliver an old result.
            last = max(reversed(results), key=lambda each: each["source"]["sequence"])
        assert last["id"] == events[-1].event["id"], [each["source"] for each in results]


def _check_audit(story):
    records = story.driver.audit()
    audited = {(r.tenant, each.caller, each.id) for r in records for each in r.requests}
    for sent in story.sent:
        identity = sent.tenant, sent.event["caller"], sent.event["id"]
        assert identity in audited or sent in story.exposed, f"not in the audit: {_name(sent)}"


def _check_nothing_is_left(story):
    for worker in story.driver.workers:
        assert worker.context.memory.total == 0 or "bug" in story.happened
        for partition in worker.partitions.values():
            assert not partition.flights.by_key and not partition.flights.waiting
    # A replaced worker may write rows of finished work, which the next owner clears away.
    if not story.happened & {"freeze", "loss"}:
        assert not any(map(story.driver.log.table, story.driver.numbers))
