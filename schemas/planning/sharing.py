"""Whether a request may share a call, and for how long its answer may be reused.

A wrong merge is the worst thing Carpool can do, and a missed one only costs a call.
"""

from __future__ import annotations

from typing import NamedTuple

from ..dialects.generation import Traits
from ..events.public import Options, Share
from ..settings.policy import Sharing, Workload


class Verdict(NamedTuple):
    ttl_s: float = 0
    unshared: str = ""  # A word for why not; empty if it may be shared.


NOT_KEPT = "not-kept"
# What each word means, and what would make such a request shareable.
REASONS = {
    "never": "The request or its workload says share = never.",
    "changes-state": "It changes state at the provider, so it is never shared.",
    "passes-through": "Its endpoint passes through, so it is never shared.",
    "tools": "It reads live data or lets the model choose a tool. List the tools in "
    "read_only_tools, or set share = always, with cache_ttl_s if "
    "later requests may have its answer.",
    "sampled": "It is sampled (no temperature 0 and no seed). The workload ci would share it.",
    "sampled-schema": "It is sampled, with an output schema. The workload extraction would "
    "share it.",
    "sampled-snapshot": "It is sampled, with a retrieval snapshot. The workload rag would "
    "share it.",
    NOT_KEPT: "It is shared only while its call runs, because its answer is not kept. Set "
    "cache_ttl_s too, in its workload or as x-carpool-cache-ttl-s. An answer that is cut short, or "
    "cannot be checked against its schema, is never kept.",
}


def share_of(options: Options, workload: Workload) -> Share:
    """What the request says about sharing, or else its workload."""
    return workload.share if options.share == "auto" else options.share


def accepts_live_data(
    sources: list[str], *, options: Options, sharing: Sharing, workload: Workload
) -> bool:
    """Whether someone has said that an answer from these tools or fields may be cached."""
    if options.cache_ttl_s is not None or set(sources) <= set(sharing.read_only_tools):
        return True
    shares_all = options.share == "always" or (workload.share, workload.when) == ("always", "any")
    return shares_all and workload.cache_ttl_s is not None


def decide(traits: Traits, options: Options, sharing: Sharing, workload: Workload) -> Verdict:
    """How long the request's answer may be reused, or else why it is not shared at all."""
    share = share_of(options, workload)
    if traits.changes_state:
        return Verdict(unshared="changes-state")
    if share == "never":
        return Verdict(unshared="never")

    asked = options.cache_ttl_s
    cap = max(sharing.max_cache_ttl_s, sharing.cache_ttl_s)
    ttl_s = sharing.cache_ttl_s if asked is None else min(asked, cap)
    free_tools = any(tool not in sharing.read_only_tools for tool in traits.tools)
    # Callers who ask at one moment would get the same live data, but a later one may not.
    may_be_live = traits.unknown_fields and not accepts_live_data(
        traits.unknown_fields, options=options, sharing=sharing, workload=workload
    )
    if not traits.sampled and not free_tools:
        return Verdict(ttl_s=0 if may_be_live else ttl_s)

    when = "any" if options.share == "always" else workload.when
    if share == "always" and (when == "any" or not free_tools):
        covered = {"any": True, "schema": traits.has_schema, "snapshot": options.retrieval_snapshot}
        if covered[when]:
            # One draw is reused only where someone has said for how long.
            has_ttl = asked is not None or workload.cache_ttl_s is not None
            return Verdict(ttl_s=ttl_s if has_ttl and not may_be_live else 0)

    if free_tools:
        return Verdict(unshared="tools")
    if traits.has_schema:
        return Verdict(unshared="sampled-schema")
    return Verdict(unshared="sampled-snapshot" if options.retrieval_snapshot else "sampled")
