"""The results as Markdown tables, and the headline ones as a chart."""

import json
import statistics
from html import escape
from itertools import groupby
from typing import NamedTuple


class _Panel(NamedTuple):
    benchmark: str
    work: str  # Its rows are those that have this in some column.
    column: str
    caption: str
    label: str = "front"


_PANELS = (
    _Panel(
        "discounts",
        "shared",
        "bill, times smaller",
        "Questions on long documents: times smaller the bill is with Carpool",
        "provider",
    ),
    _Panel(
        "ingestion",
        "1 text a request",
        "seconds",
        "Ingestion under a quota: seconds (less is better)",
    ),
    _Panel(
        "stampede",
        "two replicas",
        "calls",
        "200 duplicates, two replicas: provider calls (less is better)",
    ),
    _Panel("throughput", "90% duplicates", "per s", "HTTP, 90% duplicates: requests a second"),
    _Panel(
        "unshared",
        "sampled",
        "CPU µs a request",
        "Nothing to share: CPU µs a request (less is better)",
    ),
    _Panel(
        "unshared",
        "sampled, one connection",
        "added ms",
        "Nothing to share: ms added to a lone request (less is better)",
    ),
)


def spread(figures):
    """One figure from those of all the rounds, each of which may have a spread of its own."""
    figures = list(figures)
    middles, ends = [*map(middle, figures)], []
    for each in figures:
        ends += each.values() if isinstance(each, dict) else [each]
    digits = None if type(middles[0]) is int else 3
    median = round(statistics.median(middles), digits)
    return {"median": median, "low": min(ends), "high": max(ends)}


def over_rounds(rounds):
    """One row from a row for each round. A column that is empty or has text is as in the first."""
    return {
        column: first
        if first is None or isinstance(first, str)
        else spread(each[column] for each in rounds)
        for column, first in rounds[0].items()
    }


def middle(figure):
    return figure["median"] if isinstance(figure, dict) else figure


def tables(rows):
    """Neighbouring rows with the same columns form one table."""
    lines = []
    for columns, group in groupby(rows, key=list):
        cells = [columns, ["---"] * len(columns), *(map(_cell, row.values()) for row in group)]
        lines += [f"| {' | '.join(each)} |" for each in cells] + [""]
    return "\n".join(lines)


def _cell(value):
    if isinstance(value, dict):
        median, low, high = (_cell(value[each]) for each in ("median", "low", "high"))
        return low if low == high else f"{median} ({low} to {high})"
    return "" if value is None else f"{value:,}" if type(value) in (int, float) else str(value)


def write(folder, names):
    paths = {name: folder / f"{name}.json" for name in names}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    sections = [
        f"## {name} (seed {each['seed']}, scale {each['scale']}, runs {each.get('runs', 1)})\n\n"
        + tables(each["rows"])
        for name, each in results.items()
    ]
    (folder / "results.md").write_text("\n".join(sections))
    (folder / "chart.svg").write_text(_chart(results))


def _chart(results):
    shapes, y = [], 0
    for name, work, column, caption, label in _PANELS:
        rows = [row for row in results.get(name, {}).get("rows", []) if work in row.values()]
        if not (bars := {row[label]: value for row in rows if (value := middle(row[column]))}):
            continue
        shapes.append(f'<text x="12" y="{(y := y + 30)}" font-weight="bold">{caption}</text>')
        for front, value in bars.items():
            y, width = y + 21, max(1, round(400 * value / max(bars.values())))
            colour = "#0969da" if front == "Carpool" or label != "front" else "#afb8c1"
            shapes += [
                f'<text x="12" y="{y}">{escape(front)}</text>',
                f'<rect x="140" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{146 + width}" y="{y}">{value:,}</text>',
            ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{y + 16}" font-size="13" '
        f'font-family="sans-serif">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
