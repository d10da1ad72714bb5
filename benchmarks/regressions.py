"""Each benchmark that the last release had, for Carpool alone: then, now, and how much worse.

One that reaches Carpool only by HTTP or a command gives both the same load. The others use its
insides, so the release runs its own copy of them.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from . import installs, peers, report

# With scales that keep the whole under half an hour.
_SAME_LOAD = {"throughput": 0.5, "stampede": 1, "ingestion": 1, "embed_file": 0.2}
_OWN_COPY = {"worker": 0.25, "quota": 0.3, "streams": 1, "webhooks": 0.4, "audit": 0.25}
_OWN_COPY |= {"interfaces": 0.4, "scale": 0.4}
_SCALES = _SAME_LOAD | _OWN_COPY
_FRONTS = peers.RELEASED, "Carpool"
_WORST = 1.1
# Columns that describe the work, or that are not Carpool's.
_SIZES = {"at once", "deliveries", "entities", "from", "records", "rows", "streams"}
_OTHERS = {"front", "tool", "requests", "ratio", "plain Faust, per CPU s"}
_MORE_IS_BETTER = "per s", "per CPU s", "/s", "quota used %", "waiters", "calls at once"


def _rows(python, name, out, *options, cwd=None):
    command = python, "-m", "benchmarks", name, "--out", out, *map(str, options)
    subprocess.run(command, check=True, cwd=cwd, stdout=subprocess.DEVNULL)
    return json.loads((out / f"{name}.json").read_text())["rows"]


def _both(name, out, *options):
    """The release's rows, and today's."""
    if name in _OWN_COPY:
        python, source = installs.release()
        old = _rows(python, name, out / name / "then", *options, cwd=source)
        return old, _rows(sys.executable, name, out / name / "now", *options)
    if name == "throughput":  # Its fronts take turns.
        rows = _rows(sys.executable, name, out / name, *options, "--fronts", *_FRONTS)
        return [[row for row in rows if row["front"] == front] for front in _FRONTS]
    return [
        _rows(sys.executable, name, out / name / when, *options, "--fronts", front)
        for when, front in zip(("then", "now"), _FRONTS, strict=True)
    ]


def _figures(rows):
    """Each number, by what its row says of the work and by its column."""
    for row in rows:
        own = {column: value for column, value in row.items() if column not in _OTHERS}
        work = {c: value for c, value in own.items() if c in _SIZES or isinstance(value, str)}
        label = ", ".join(v if isinstance(v, str) else f"{c} {v:,}" for c, v in work.items())
        for column, value in own.items():
            if column not in work and value is not None:
                yield (label, column), value


def _compare(old, new):
    """`old` and `new` have the values of each figure, one for each round."""
    for label, column in (key for key in old if key in new):
        then, now = report.spread(old[label, column]), report.spread(new[label, column])
        better, worse = report.middle(then), report.middle(now)
        if column.endswith(_MORE_IS_BETTER):
            better, worse = worse, better
        yield {
            "work": label,
            "figure": column,
            peers.RELEASED: then,
            "now": now,
            "times as bad": round(worse / better, 2) if better else None,
            "verdict": "WORSE" if worse > _WORST * better else "",
        }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regressions", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Default: all of {', '.join(_SCALES)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, help="Default: each benchmark has its own.")
    parser.add_argument("--rounds", type=int, default=1, help="More, to tell a loss from noise.")
    parser.add_argument("--out", type=Path, default=Path("build/regressions"))
    given = parser.parse_args()
    if unknown := set(given.names) - set(_SCALES):
        parser.error(f"the release has no such benchmark: {min(unknown)}")
    out, worse = given.out.absolute(), []
    for name in given.names or _SCALES:
        sides = defaultdict(list), defaultdict(list)
        options = "--seed", given.seed, "--scale", given.scale or _SCALES[name]
        for _ in range(given.rounds):
            for side, rows in zip(sides, _both(name, out, *options), strict=True):
                for key, value in _figures(rows):
                    side[key].append(value)
        rows = list(_compare(*sides))
        (out / f"{name}.md").write_text(table := f"## {name}\n\n{report.tables(rows)}")
        print(table, flush=True)
        worse += [{"benchmark": name} | row for row in rows if row["verdict"]]
    print(f"## More than {_WORST - 1:.0%} worse\n\n{report.tables(worse) or 'Nothing.'}")
    sys.exit(bool(worse))


if __name__ == "__main__":
    main()
