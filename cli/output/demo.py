"""The demo's figures, side by side."""

from __future__ import annotations

import orjson
import typer

from ...workflows.demo.comparison import Result

_ROWS = {
    "calls": "Calls the provider got",
    "throttled": "  refused with 429",
    "answered": "Callers answered",
    "wrong": "  with a wrong answer",
    "failed": "Callers that gave up",
    "tokens_per_answer": "Tokens billed per answer",
    "seconds": "Seconds",
}


def print_results(results: list[Result], *, simulated: bool, as_json: bool) -> None:
    if not as_json:
        return typer.echo("\n".join(map(_table, results)))
    bursts = {
        burst.name: {"requests": len(burst.texts), "direct": direct, "carpool": shared}
        for burst, direct, shared in results
    }
    typer.echo(orjson.dumps({"simulated": simulated, "bursts": bursts}))


def _table(result: Result) -> str:
    burst, direct, shared = result
    lines = ["", typer.style(burst.title, bold=True), f"{'Direct':>36}{'With Carpool':>16}"]
    for name, label in _ROWS.items():
        if name in direct:
            lines.append(f"  {label:<24}{direct[name]:>10,}{shared[name]:>16,}")
    return "\n".join(lines)
