"""Topics' settings: ask for what is wanted, accept what is safe, and name what is not.

A managed service may refuse a setting, change its value, or leave it out of what it reports.
"""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import structlog
from aiokafka import errors

from ..schemas.settings.environment import SetupError
from .connection import admin_api
from .topic_admin import (
    CREATED,
    RECORD_BYTES,
    Config,
    check_takes_records,
    takes_records,
    topic_resource,
)

log = structlog.get_logger()


_SET_ON_TOPIC = 1  # Kafka's number for a setting's source, as against a broker's default.
_UNCLEAN = "unclean.leader.election.enable"
_LONGER_SEGMENTS_MS = (600_000, 14_400_000)
_REFUSED_SETTING = (
    errors.PolicyViolationError.errno,
    errors.InvalidConfigurationError.errno,
    errors.InvalidRequestError.errno,
)
# A controller refuses a request that would write 10,000 records, one for each partition or setting.
_RECORDS_PER_REQUEST, _RECORDS_PER_TOPIC = 4000, 10
_TOPICS_PER_REQUEST = 200
_SETTLING_TRIES, _SETTLING_S = 10, 0.2
_LESS_RETENTION = (
    " If the service allows no more, lower kafka.retention_days, and any timeout, TTL or "
    "remember_days above it."
)


class Wanted(NamedTuple):
    """What one topic should be like."""

    partitions: int
    config: Config
    exact: bool = True  # Whether the number of partitions matters.
    least_retention_s: float = math.inf  # If less than `config` asks for will do.
    needed: bool = True  # Otherwise Carpool starts without it, and is slower or does less.

    @property
    def least_retention_ms(self) -> int:
        return int(min(int(self.config.get("retention.ms", 0)), self.least_retention_s * 1000))

    def choices(self, key: str, best: str) -> list[str]:
        """The values to ask for, best first."""
        if key == "segment.ms":
            return [best, *(str(each) for each in _LONGER_SEGMENTS_MS if each > int(best))]
        if key == "retention.ms" and 0 < self.least_retention_ms < int(best):
            return [best, str(self.least_retention_ms)]
        # Deleting only clears the journal's last segment, whose rows may quote prompts.
        return [best, "compact"] if best == "compact,delete" else [best]


async def create(admin: Any, topics: dict[str, Wanted], copies: int) -> list[str]:
    """Returns those that were refused, and are not needed. Raises SetupError for any other."""
    safety = {"min.insync.replicas": str(min(2, max(1, copies - 1))), _UNCLEAN: "false"}
    asked = {name: each._replace(config=each.config | safety) for name, each in topics.items()}
    refusals = await _create_all(admin, asked, copies)
    allowed: dict[str, Config] = {}  # By what was asked for, which all tenants' topics share.
    again: dict[str, Wanted] = {}
    for name, (code, _) in refusals.items():
        if code in _REFUSED_SETTING:
            if (kind := repr(asked[name])) not in allowed:
                allowed[kind] = await _allowed_config(admin, name, asked[name], copies)
            again[name] = asked[name]._replace(config=allowed[kind])
    refusals = {name: why for name, why in refusals.items() if name not in again}
    refusals |= await _create_all(admin, again, copies)
    for name, (code, detail) in refusals.items():
        if topics[name].needed:
            why = errors.for_code(code).__name__
            raise SetupError(f"Cannot create the topic {name}: {why} {detail}")
    return list(refusals)


async def _allowed_config(admin: Any, name: str, topic: Wanted, copies: int) -> Config:
    """Refusals are worded differently everywhere, so each setting is tried, without effect."""
    allowed: Config = {}
    for key, best in topic.config.items():
        for value in topic.choices(key, best):
            trial = {name: topic._replace(config=allowed | {key: value})}
            if not await _create_all(admin, trial, copies, validate_only=True):
                allowed[key] = value
                break
    refused = [f"{key}={best}" for key, best in topic.config.items() if allowed.get(key) != best]
    log.warning("Kafka does not allow some of a topic's settings", topic=name, refused=refused)
    if "compact" in topic.config["cleanup.policy"] and "cleanup.policy" not in allowed:
        return topic.config  # It is of no use uncompacted, so let the refusal stand.
    return allowed


async def _create_all(
    admin: Any, topics: dict[str, Wanted], copies: int, *, validate_only: bool = False
) -> dict[str, tuple[int, list[str]]]:
    """Returns the error code and message of each that was refused."""
    refusals: dict[str, tuple[int, list[str]]] = {}
    for names in _in_requests(topics):
        new = [
            admin_api.NewTopic(
                name,
                num_partitions=topics[name].partitions,
                replication_factor=copies,
                topic_configs=topics[name].config,
            )
            for name in names
        ]
        response = await admin.create_topics(new, validate_only=validate_only)
        for name, code, *detail in response.topic_errors:
            if code not in CREATED:
                refusals[name] = code, detail
    return refusals


def _in_requests(topics: dict[str, Wanted]) -> Iterator[list[str]]:
    names: list[str] = []
    records = 0
    for name, topic in topics.items():
        names.append(name)
        records += topic.partitions + _RECORDS_PER_TOPIC
        if records >= _RECORDS_PER_REQUEST or len(names) == _TOPICS_PER_REQUEST:
            yield names
            names, records = [], 0
    if names:
        yield names


class Found(NamedTuple):
    config: Config
    own: Config  # What is set on the topic itself.


async def check_configs(admin: Any, wanted: dict[str, Wanted], *, change: bool) -> None:
    """With `change`, first put right what can be. Raises SetupError if a topic is not safe."""
    found = await describe(admin, wanted)
    if unread := sorted(wanted.keys() - found.keys()):
        log.warning("a topic's settings cannot be read, so they are not checked", topic=unread[0])
    if change:
        found |= await _correct(admin, wanted, found)
    shortened: defaultdict[str, list[str]] = defaultdict(list)
    for name, (config, _) in found.items():
        _check_safety(name, wanted[name], config)
        if 0 <= _retention_ms(config) < int(wanted[name].config.get("retention.ms", 0)):
            shortened[config["retention.ms"]].append(name)
    for ms, names in shortened.items():
        log.warning("Kafka keeps a topic for less time than asked", topic=names[0], retention_ms=ms)


async def describe(admin: Any, topics: Collection[str]) -> dict[str, Found]:
    found: dict[str, Found] = {}
    names = list(topics)
    for at in range(0, len(names), _TOPICS_PER_REQUEST):
        asked = map(topic_resource, names[at : at + _TOPICS_PER_REQUEST])
        (response,) = await admin.describe_configs(list(asked))
        for code, _, _, name, entries in response.resources:
            if not code:
                given = [each for each in entries if each[1] is not None]
                own = {each[0]: each[1] for each in given if each[3] == _SET_ON_TOPIC}
                found[name] = Found(config={each[0]: each[1] for each in given}, own=own)
    return found


def _corrections(topic: Wanted, config: Config) -> Config:
    """Only what Kafka reports can be seen to be wrong."""
    keys = ("retention.ms", "flush.messages")
    right = {key: topic.config[key] for key in keys if key in topic.config} | {_UNCLEAN: "false"}
    if not takes_records(config):
        right["max.message.bytes"] = str(RECORD_BYTES)
    if "delete" not in config.get("cleanup.policy", "delete"):
        right.pop("retention.ms", None)
    return {key: value for key, value in right.items() if config.get(key, value) != value}


async def _correct(
    admin: Any, wanted: dict[str, Wanted], found: dict[str, Found]
) -> dict[str, Found]:
    """Returns the settings of the topics that it has changed, as they are now."""
    changed: dict[str, Wanted] = {}
    for name, (config, own) in found.items():
        topic = wanted[name]
        # Never of a topic that is used otherwise, which a new retention or policy would damage.
        if not (due := _corrections(topic, config)) or not _is_cleaned_safely(topic, config):
            continue
        for attempt in (topic.config | due, due, *({key: value} for key, value in due.items())):
            # This call replaces all of a topic's own settings, so the others are sent again.
            (response,) = await admin.alter_configs([topic_resource(name, own | attempt)])
            if not response.resources[0][0]:
                changed[name], own = topic, own | attempt
                if due.items() <= own.items():
                    break
    # A broker hears of a change a moment later, and a service may have quietly clamped it.
    latest: dict[str, Found] = {}
    for _ in range(_SETTLING_TRIES if changed else 0):
        latest = await describe(admin, changed)
        if not any(_corrections(wanted[name], each.config) for name, each in latest.items()):
            break
        await asyncio.sleep(_SETTLING_S)
    return latest


def _is_cleaned_safely(topic: Wanted, config: Config) -> bool:
    best = topic.config["cleanup.policy"]
    policies = sorted(each.strip() for each in config.get("cleanup.policy", best).split(","))
    return ",".join(policies) in topic.choices("cleanup.policy", best)


def _retention_ms(config: Config) -> int:
    """Negative if records are not deleted for their age, or Kafka does not say."""
    deletes = "delete" in config.get("cleanup.policy", "delete")
    return int(config.get("retention.ms", -1)) if deletes else -1


def _check_safety(name: str, topic: Wanted, config: Config) -> None:
    needs = f"The topic {name} needs"
    if not _is_cleaned_safely(topic, config):
        raise SetupError(f"{needs} cleanup.policy={topic.config['cleanup.policy']}")
    check_takes_records(name, config)
    if config.get(_UNCLEAN) == "true":
        why = "or a broker that is behind may take over, and lose accepted requests"
        raise SetupError(f"{needs} {_UNCLEAN}=false, {why}")
    if 0 <= (has := _retention_ms(config)) < (least := topic.least_retention_ms):
        raise SetupError(
            f"{needs} retention.ms of {least} or more, but has {has}.{_LESS_RETENTION}"
        )
