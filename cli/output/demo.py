"""The demo's figures, side by side."""

from __future__ import annotations

import orjson
import typer

from ...schemas.stored.tally import Tally
from ...workflows.demo.comparison import Comparison, Result
from .terminal import dollars

_ROWS = {
    "calls": "Calls the provider got",
    "throttled": "  refused with 429",
    "answered": "Callers answered",
    "wrong": "  with a wrong answer",
    "failed": "Callers that gave up",
    "tokens_per_answer": "Tokens billed per answer",
    "usd_per_1000": "USD per 1,000 answers",
    "seconds": "Seconds",
}
_PIPELINE_ROWS = {
    "changes": "Edits and deletes",
    "texts": "Texts billed",
    "calls": "Calls the provider got",
    "wrong": "Documents left stale",
}


def print_results(comparison: Comparison, *, simulated: bool, as_json: bool) -> None:
    results, pipeline = comparison.results, comparison.pipeline
    if not as_json:
        return typer.echo("\n".join([*map(_table, results), *_pipeline_lines(pipeline)]))
    bursts = {
        burst.name: {"requests": len(burst.texts), "direct": direct, "carpool": shared}
        for burst, direct, shared in results
    }
    typer.echo(
        orjson.dumps({"simulated": simulated, "bursts": bursts, "pipeline": pipeline or None})
    )


def _pipeline_lines(figures: dict[str, int]) -> list[str]:
    if not figures:
        return []
    title = typer.style("A pipeline: the topic docs, embedded into docs.vectors", bold=True)
    return ["", title, *(f"  {label:<24}{figures[n]:>26,}" for n, label in _PIPELINE_ROWS.items())]


def print_savings(totals: Tally) -> None:
    causes = {cause: dollars(usd) for cause, usd in totals.saved_usd.items()}
    causes["merged"] = f"{round(totals.merged_calls):,} calls"
    typer.echo(typer.style(f"\nCarpool spent {dollars(totals.usd)}, and saved:", bold=True))
    typer.echo("\n".join(f"  {cause:<24}{saved:>10}" for cause, saved in causes.items()))


def _table(result: Result) -> str:
    burst, direct, shared = result
    lines = ["", typer.style(burst.title, bold=True), f"{'Direct':>36}{'With Carpool':>16}"]
    for name, label in _ROWS.items():
        if name in direct:
            lines.append(f"  {label:<24}{direct[name]:>10,}{shared[name]:>16,}")
    return "\n".join(lines)
