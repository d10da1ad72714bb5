"""The places where two JSON values differ, each as a change that can be tried by itself."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import msgspec

from ...schemas.bodies.fingerprint import Json

_ABSENT = object()
_SHOWN_CHARS = 60
Steps = tuple[str | int, ...]


class Change(NamedTuple):
    steps: Steps
    old: Any
    new: Any
    reorders: bool = False

    @property
    def path(self) -> str:
        return "".join(
            f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{json.dumps(step)}]"
            for step in self.steps
        ).lstrip(".")

    def sides(self) -> tuple[str, str]:
        """Both values, in ASCII so that nothing is invisible, and cut to where they part."""
        if self.reorders:
            old, new = (f"keys in the order {json.dumps(list(v))}" for v in (self.old, self.new))
        else:
            old, new = _shown(self.old), _shown(self.new)
        long = max(len(old), len(new)) > _SHOWN_CHARS and not self.reorders
        parting = next((at for at, (a, b) in enumerate(zip_longest(old, new)) if a != b), 0)
        start = max(0, parting - _SHOWN_CHARS // 2) if long else 0
        return _cut(old, start), _cut(new, start)

    def applied_to(self, node: Any) -> Any:
        if not self.steps:
            return self.new
        step, rest = self.steps[0], self._replace(steps=self.steps[1:])
        if isinstance(step, int):
            changed = rest.applied_to(node[step] if step < len(node) else _ABSENT)
            return [*node[:step], *([] if changed is _ABSENT else [changed]), *node[step + 1 :]]
        fields: Json = {**node, step: rest.applied_to(node.get(step))}
        return {name: value for name, value in fields.items() if value is not _ABSENT}


def changes(old: Any, new: Any, steps: Steps = ()) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        ours, theirs = cast(Json, old), cast(Json, new)
        for name in ours | theirs:
            yield from changes(ours.get(name, _ABSENT), theirs.get(name, _ABSENT), (*steps, name))
        order = [name for name in theirs if name in ours]
        if steps and order != [name for name in ours if name in theirs]:
            yield Change(steps, ours, {name: ours[name] for name in order} | ours, reorders=True)
    elif isinstance(old, list) and isinstance(new, list):
        pairs = zip_longest(cast(list[Any], old), cast(list[Any], new), fillvalue=_ABSENT)
        for index, (left, right) in enumerate(pairs):
            yield from changes(left, right, (*steps, index))
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield Change(steps, old, new)


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    if isinstance(value, msgspec.Raw):  # A number that is too large for a float.
        return bytes(value).decode()
    return json.dumps(value, default=lambda number: float(bytes(number)))


def _cut(text: str, start: int) -> str:
    end = start + 2 * _SHOWN_CHARS
    return f"{'...' if start else ''}{text[start:end]}{'...' if end < len(text) else ''}"
