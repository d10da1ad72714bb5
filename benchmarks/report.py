"""The results as Markdown tables, and the headline ones as a chart."""

import json
from html import escape
from itertools import groupby

# Benchmark, workload, column, caption.
_PANELS = (
    (
        "ingestion",
        "1 text a request",
        "seconds",
        "Ingestion under a quota: seconds (less is better)",
    ),
    ("stampede", "two replicas", "calls", "200 duplicates, two replicas: provider calls"),
    ("throughput", "90% duplicates", "per s", "HTTP, 90% duplicates: requests a second"),
    ("throughput", "unique", "per s", "HTTP, all unique: requests a second"),
)


def tables(rows):
    """Neighbouring rows with the same columns form one table."""
    lines = []
    for columns, group in groupby(rows, key=list):
        cells = [columns, ["---"] * len(columns), *(map(_cell, row.values()) for row in group)]
        lines += [f"| {' | '.join(each)} |" for each in cells] + [""]
    return "\n".join(lines)


def _cell(value):
    return "" if value is None else f"{value:,}" if type(value) in (int, float) else str(value)


def write(folder, names):
    paths = {name: folder / f"{name}.json" for name in names}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    sections = [
        f"## {name} (seed {each['seed']}, scale {each['scale']})\n\n{tables(each['rows'])}"
        for name, each in results.items()
    ]
    (folder / "results.md").write_text("\n".join(sections))
    (folder / "chart.svg").write_text(_chart(results))


def _chart(results):
    shapes, y = [], 0
    for name, workload, column, caption in _PANELS:
        rows = results.get(name, {}).get("rows", [])
        if not (bars := {row["front"]: row[column] for row in rows if row["workload"] == workload}):
            continue
        shapes.append(f'<text x="12" y="{(y := y + 30)}" font-weight="bold">{caption}</text>')
        for front, value in bars.items():
            y, width = y + 21, max(1, round(440 * value / max(bars.values())))
            colour = "#0969da" if front == "Carpool" else "#afb8c1"
            shapes += [
                f'<text x="12" y="{y}">{escape(front)}</text>',
                f'<rect x="100" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{106 + width}" y="{y}">{value:,}</text>',
            ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{y + 16}" font-size="13" '
        f'font-family="sans-serif">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )
