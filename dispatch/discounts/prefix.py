"""The beginnings of a prompt, as hashes that are equal wherever a provider could share them."""

from __future__ import annotations

from hashlib import sha256
from typing import NamedTuple

import msgspec

from ...schemas.bodies import fingerprint
from ...schemas.planning.plan import Plan

# About 512 tokens. No paid provider caches less, and less is not worth a wait.
MIN_BYTES = 2048
# A prompt is cut at lengths that grow by this factor, so a long one has few hashes.
_GROWTH = 1.25
# Boundaries in the middle of a long conversation were the last ones of its earlier turns.
_FIRST_BOUNDARIES, _LAST_BOUNDARIES = 4, 12
_KEY_CHARS = 16


class Point(msgspec.Struct, frozen=True, gc=False):
    """A place in a prompt."""

    key: str  # The hash of everything up to it.
    size: int  # The bytes up to it.
    block: int = -1  # The block that ends there, if it can carry a marker.


class Prefixes(NamedTuple):
    cuts: list[Point]  # At set lengths, for providers that cache wherever prompts agree.
    boundaries: list[Point]  # For those that cache at markers.
    size: int
    is_marked: bool  # By its caller, so Carpool adds no marker.

    @property
    def keys(self) -> list[str]:
        return [point.key for point in (*self.cuts, *self.boundaries)]


def prefixes_of(plan: Plan, *, flex: bool, priority: int, salt: bytes) -> Prefixes | None:
    """None if the prompt is too short to matter.

    No key is the same for two tenants. Nor for two priorities, or the higher would have to wait
    for a leader that is far back in the queue.
    """
    if len(plan.body) < MIN_BYTES:
        return None
    endpoint, lane, body = plan.target.generation, plan.lane, fingerprint.parse(plan.body)
    settings = [body.get(name) for name in endpoint.cache_settings]
    scope = lane.tenant, lane.route, lane.model, plan.target.path, plan.headers, flex, settings
    hashed = sha256(salt + msgspec.json.encode((scope, priority)))
    cuts: list[Point] = []
    boundaries: list[Point] = []
    size, next_cut = 0, MIN_BYTES
    for index, block in enumerate(endpoint.blocks(body)):
        rest = memoryview(msgspec.json.encode((block.role, block.content)))
        while size + len(rest) > next_cut:
            hashed.update(rest[: next_cut - size])
            rest, size = rest[next_cut - size :], next_cut
            cuts.append(Point(key=hashed.hexdigest()[:_KEY_CHARS], size=size))
            next_cut = int(next_cut * _GROWTH)
        hashed.update(rest)
        size += len(rest)
        if block.holder is not None and size >= MIN_BYTES:
            boundaries.append(Point(key=hashed.hexdigest()[-_KEY_CHARS:], size=size, block=index))
    del boundaries[_FIRST_BOUNDARIES:-_LAST_BOUNDARIES]
    is_marked = any(word in plan.body for word in endpoint.marker_words)
    return Prefixes(cuts, boundaries, size=size, is_marked=is_marked) if cuts else None
