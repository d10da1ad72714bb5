"""Endpoints whose requests pass through as they are. A dialect lists all that may."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ..bodies.fingerprint import Json
from ..bodies.forms import Part
from .endpoint import BodyKind, Endpoint, SharedAs
from .state import FindMade, Made
from .values import count_of, obj

# What stands for the model in quotas, prices and the audit, when a call does not have one.
NO_MODEL = ""  # It runs none, and is free.
UNNAMED = "unnamed"  # The provider chooses.
BATCH = "batch"  # Its requests name their own, and their usage is never seen.

# One segment of a path. It holds no escape, and is never `.` or `..`.
_SEGMENT = r"\w[\w.-]{0,511}"
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_USAGE_NAMES = (
    ("input_tokens", "prompt_tokens", "total_input_tokens", "totalTokenCount"),
    ("output_tokens", "completion_tokens", "total_output_tokens"),
)


class Runs(Enum):
    NOTHING = auto()
    MODEL = auto()
    BATCH = auto()


class Paging(NamedTuple):
    """How a list of all that an account has is laid out."""

    items: str = "data"
    id: str = "id"
    size: str = "limit"
    # The next page is asked for by an item's id...
    after: str = ""
    before: str = ""
    # ...or by a token: its field in the answer, and its parameter in the query.
    token_field: str = ""
    token_parameter: str = ""


class PathParts(NamedTuple):
    ids: tuple[str, ...]
    model: str | None


@dataclass(eq=False)
class Passed(Endpoint):
    """In `path`, `{id}` or `{files/id}` is an id that the tenant must own, and `{model}` a model.

    `*` is any one segment, which the provider looks up within the id before it.
    """

    shared_as = SharedAs.NEVER

    methods: str
    path: str = ""
    runs: Runs = Runs.NOTHING
    body_kind: BodyKind = BodyKind.JSON
    makes: FindMade | None = None  # For a list, in each of its items.
    lists: Paging | None = None
    # The requests inside its JSON or its form, which the provider will run later.
    requests_in: Callable[[Json, list[Part]], list[Json]] | None = None
    # Changes an object of the answer, in place, so that its links lead back through Carpool.
    relink: Callable[[Json], None] | None = None
    _pattern: re.Pattern[str] = field(init=False)

    def __post_init__(self) -> None:
        def group(found: re.Match[str]) -> str:
            if found[1] == "model":
                return "(?P<model>*)"
            return f"({found[1].removesuffix('id')}*)"

        pattern = _PLACEHOLDER.sub(group, self.path).replace("*", _SEGMENT)
        self._pattern = re.compile(pattern, re.ASCII)

    def match(self, path: str) -> PathParts | None:
        found = self._pattern.fullmatch(path)
        if found is None:
            return None
        model_group = self._pattern.groupindex.get("model")
        ids = (each for number, each in enumerate(found.groups(), 1) if number != model_group)
        return PathParts(ids=tuple(ids), model=found.groupdict().get("model"))

    @property
    def names_one_thing(self) -> bool:
        """Whether its path is that of a stored thing itself, and not of a part of one."""
        return self.path.endswith("id}") and self.path.count("{") == 1

    def made(self, data: Json) -> Iterable[Made]:
        return self.makes(data) if self.makes else ()


def usage_in(data: Json) -> tuple[int, int]:
    """The tokens in and out that an answer or event reports, under any API's names."""
    holder = obj(data.get("interaction", data))
    usage = obj(holder.get("usage") or holder.get("usageMetadata"))
    tokens_in, tokens_out = (max(count_of(usage.get(n)) for n in names) for names in _USAGE_NAMES)
    return tokens_in, tokens_out
