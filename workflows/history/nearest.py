"""For a request that a recording lacks: the recorded one that is most like it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import islice

from ...schemas.bodies import fingerprint
from ...schemas.errors import Refusal
from ...schemas.planning.plan import Plan
from ...schemas.planning.planner import Planner
from ..admin.differences import changes
from .archive import Archive, Entry

# A miss must stay quick in a recording of any size.
_MAX_COMPARED, _MAX_BYTES = 5000, 2**25
_SHOWN = 3
_WORD = re.compile(rb"\w+")
_OPTIONS = {"url", "schema_version", "retrieval_snapshot", "files", "headers"}


def nearest(archive: Archive, planner: Planner, plan: Plan, entries: Iterable[Entry]) -> str:
    """A sentence that names it and how it differs, or else nothing. It quotes no other tenant."""
    words, best, read_bytes = set(_WORD.findall(plan.body)), None, 0
    own = (each for each in entries if each.record.tenant == plan.resolved.tenant)
    for entry in islice(own, _MAX_COMPARED):
        if prompt := archive.prompt(entry):
            theirs = set(_WORD.findall(prompt.body))
            likeness = len(words & theirs) / max(1, len(words | theirs))
            rank = entry.record.url == plan.resolved.options.url, likeness
            if best is None or rank > best[0]:
                best = rank, entry, prompt
            if (read_bytes := read_bytes + len(prompt.body)) > _MAX_BYTES:
                break
    if best is None:
        return ""
    _, entry, prompt = best
    try:
        recorded = _content(planner.plan(prompt.options, prompt.body))
        found = list(islice(changes(recorded, _content(plan)), _SHOWN + 1))
    except (Refusal, RecursionError):
        return ""
    told = ["{} was {}, and is now {}".format(each.path, *each.sides()) for each in found[:_SHOWN]]
    how = "; ".join(told + ["and more"] * (len(found) > _SHOWN))
    name = f"{entry.outcome.id} ({entry.record.fingerprint[:12]})"
    return f"The nearest recorded request is {name}: {how or 'its body is the same'}"


def _content(plan: Plan) -> dict[str, object]:
    """Its body, with the options that may change its fingerprint."""
    options = plan.resolved.options.model_dump(include=_OPTIONS)
    return {**fingerprint.parse(plan.body), "carpool": options}
