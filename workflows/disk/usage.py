"""How much the data folder holds, by looking at its files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from ...schemas.events.topics import Topics
from ...schemas.settings.models import Settings
from ...transport.broker.segments import segments_of
from ..text import sized
from .folder import broker_folder, topics_folder

Kind = Literal["prompts", "answers", "stored", "index", "audit", "dead_letters", "other"]
_WORDS: dict[Kind, str] = {
    "prompts": "prompts",
    "answers": "answers and replies",
    "stored": "vectors and long-lived answers",
    "index": "their index",
    "audit": "audit",
    "dead_letters": "dead letters",
    "other": "other",
}


class Segment(NamedTuple):
    """One file of a partition of the embedded broker. Kafka frees the disk a file at a time."""

    topic: str
    partition: int
    path: Path
    next_offset: int | None  # Where the next one begins. None for the one that is being written.
    size: int
    written_at: float


class Held(msgspec.Struct):
    folder: str
    bytes: dict[Kind, int]
    cluster: str | None = None  # Where the topics are, if not in the folder.

    def __str__(self) -> str:
        total = sum(self.bytes.values())
        # What is under a hundredth of it would only be noise.
        parts = [
            f"{_WORDS[k]} {sized(size)}" for k, size in self.bytes.items() if size > total / 100
        ]
        elsewhere = f". The topics are on Kafka at {self.cluster}" if self.cluster else ""
        listed = f" ({', '.join(parts)})" if parts else ""
        return f"{sized(total)} in {self.folder}{listed}{elsewhere}"


def kind_of(topic: str, topics: Topics) -> Kind:
    if topic in (topics.requests, topics.journal, topics.redo):
        return "prompts"
    if topic == topics.results or topic.startswith((topics.replies(""), topics.transient(""))):
        return "answers"
    others: dict[str, Kind] = {
        topics.kept: "stored",
        topics.audit: "audit",
        topics.dead_letters: "dead_letters",
    }
    return others.get(topic, "other")


def measure(settings: Settings, data_dir: Path) -> Held:
    sizes = dict.fromkeys(_WORDS, 0)
    topics = Topics(settings.kafka.topic_prefix)
    for folder in _partition_folders(data_dir):
        sizes[kind_of(folder.name.rpartition("-")[0], topics)] += size_of(folder)
    sizes["index"] = size_of(data_dir / "index")
    sizes["answers"] += size_of(data_dir / "work")
    sizes["other"] += max(0, size_of(broker_folder(data_dir)) - size_of(topics_folder(data_dir)))
    is_here = (topics_folder(data_dir) / f"{topics.requests}-0").exists()
    cluster = None if is_here else settings.kafka.bootstrap_servers
    return Held(folder=str(data_dir), bytes=sizes, cluster=cluster)


def segments(data_dir: Path) -> Iterator[Segment]:
    """Each partition's, oldest first."""
    for folder in _partition_folders(data_dir):
        topic, _, number = folder.name.rpartition("-")
        paths = segments_of(folder)
        starts = [int(path.stem) for path in paths]
        for path, next_offset in zip(paths, [*starts[1:], None], strict=False):
            with suppress(FileNotFoundError):  # Kafka has just deleted it.
                about = path.stat()
                yield Segment(topic, int(number), path, next_offset, about.st_size, about.st_mtime)


def _partition_folders(data_dir: Path) -> list[Path]:
    folders = topics_folder(data_dir).glob("*-*")
    return [each for each in folders if each.name.rpartition("-")[2].isdecimal()]


def size_of(folder: Path) -> int:
    """In blocks, since Kafka's indexes are long files that are mostly holes."""
    size = 0
    for place, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                size += os.lstat(os.path.join(place, name)).st_blocks * 512
    return size
