"""What `replay` prints."""

from __future__ import annotations

from base64 import b64decode
from collections import Counter

from ...workflows.history.archive import Archive
from ...workflows.history.resend import Comparison, Quote, Resent
from ...workflows.history.responses import RecordedResponse
from ...workflows.text import counted, printable
from .terminal import clock, dollars, note, print_bytes, print_json

_SHOWN_CHARS = 300
_CONTEXT_CHARS = 60


def print_response(response: RecordedResponse, *, as_json: bool, raw: bool) -> None:
    if as_json:
        print_json([response])
    elif raw:
        print_bytes(b64decode(response.body) if response.encoding else response.body.encode())
    else:
        status = f"HTTP {response.http_status}" if response.http_status else "no reply"
        facts = clock(response.at), response.tenant, response.caller, response.id, response.outcome
        body = f"GAP: {response.gap}" if response.gap else response.body.rstrip()
        lines = ["  ".join([*facts, status]), *body.splitlines()]
        print("\n".join(map(printable, lines)), end="\n\n")


def report_gaps(archive: Archive, gaps: Counter[str]) -> bool:
    """True if there are none."""
    for gap, count in gaps.items():
        note(f"Gap in {counted(count, 'request')}: {gap}.")
    for gap in archive.gaps:
        note(f"Gap: {gap}.")
    return not gaps and not archive.gaps


def print_quote(quote: Quote) -> None:
    if quote.changing_state:
        requests = counted(quote.changing_state, "request")
        note(f"Leaving out {requests} that changed a provider's state.")
    if not quote.generations and not quote.inputs:
        return note("There is nothing to send.")
    cost = f"about {dollars(quote.usd)}"
    if not quote.all_priced:
        cost = f"more than {dollars(quote.usd)}" if quote.usd else "an unknown amount"
        cost += ", since a model has no price. Add it to [prices]"
    what = f"{counted(quote.generations, 'prompt')} and {counted(quote.inputs, 'embedding input')}"
    note(f"This sends {what}, which took {counted(quote.tokens, 'token')}. It will cost {cost}.")


def print_comparison(found: Comparison, *, as_json: bool) -> None:
    if as_json:
        return print_json([found])
    if found.verdict == "same":
        return
    others = f" and {found.requests - 1:,} more" if found.requests > 1 else ""
    print(printable(f"{found.verdict}: {found.id} from {found.caller}{others}"))
    if found.similarity is not None:
        return print(f"  cosine similarity {found.similarity:.4f}")
    # Start just before the first difference, which may be far into a long answer.
    pairs = enumerate(zip(found.before, found.after, strict=False))
    shorter = min(len(found.before), len(found.after))
    start = max(0, next((at for at, (old, new) in pairs if old != new), shorter) - _CONTEXT_CHARS)
    for sign, text in (("-", found.before), ("+", found.after)):
        print(printable(f"  {sign} {'...' if start else ''}{text[start:][:_SHOWN_CHARS]}"))


def print_resent(resent: Resent) -> None:
    verdicts, spent = resent
    cost = f", {dollars(spent.usd)}" if spent.usd else ""
    note(
        f"{verdicts['same']:,} the same, {verdicts['changed']:,} changed, "
        f"{verdicts['failed']:,} failed. It took {counted(spent.calls, 'call')}, "
        f"{counted(spent.tokens_in + spent.tokens_out, 'token')}{cost}."
    )
