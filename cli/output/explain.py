"""What `explain` prints for people."""

from __future__ import annotations

from ...schemas.planning.sharing import REASONS
from ...workflows.admin.explanation import Comparison, Explanation, Report
from ...workflows.text import printable


def render(report: Report) -> str:
    blocks = [*map(_render_request, report.requests), *map(_render_comparison, report.comparisons)]
    if report.stand_in_route:
        blocks.append(["No route is set, so these fingerprints are for a stand-in route."])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def _render_request(request: Explanation) -> list[str]:
    if request.unshared:
        verdict = f"no. {REASONS[request.unshared]}"
    else:
        verdict = "yes, input by input" if request.inputs > 1 else "yes"
        ttl_s = request.cache_ttl_s
        verdict += f", and cached for {ttl_s:,.0f} s" if ttl_s else ", but only while in flight"
    lines = [
        request.name,
        f"  Fingerprint  {request.fingerprint}",
        f"  Request      {request.url} for {request.model}",
        f"  Goes to      route {request.route}, as tenant {request.tenant}",
        f"  Shared       {verdict}",
    ]
    if request.workloads:
        lines.append(f"  Shared with  --workload {' or '.join(request.workloads)}")
    return lines


def _render_comparison(pair: Comparison) -> list[str]:
    if pair.share_a_call:
        verdict = "share one call"
    elif pair.same_fingerprint:
        verdict = "are equivalent, but each gets its own call unless both may be shared"
    elif pair.shared_inputs:
        verdict = f"differ, but share {pair.shared_inputs:,} of their inputs"
    else:
        verdict = "are different requests"
    lines = [f"{pair.first} and {pair.other} {verdict}."]
    for each in sorted(pair.differences, key=lambda each: not each.counts):
        weight = "Counts " if each.counts else "Ignored"
        lines.append(f"  {weight}  {each.path}: {each.first} -> {each.other}")
    return lines if pair.complete else [*lines, "  There are more differences."]
