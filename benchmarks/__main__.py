"""Runs the benchmarks on a broker of their own, and writes their tables and a chart."""

import argparse
import gc
import importlib
import inspect
import json
import logging
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import uvloop

from carpool.transport.broker import Broker

from . import embed_file, installs, peers, report

NAMES = (
    *("worker", "throughput", "unshared", "stampede", "ingestion", "embed_file", "quota", "zoo"),
    *("streams", "webhooks", "pipelines", "audit", "interfaces", "features", "scale"),
    *("discounts", "tenants"),
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"Default: all of {', '.join(NAMES)}")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--scale", type=float, default=1, help="Below 1 for a quick look.")
parser.add_argument("--runs", type=int, default=1, help="More, for medians of whole runs.")
parser.add_argument("--out", type=Path, default=Path("build/bench"))
parser.add_argument(
    "--fronts",
    nargs="+",
    choices=dict.fromkeys(peers.NAMES + embed_file.CHOICES),
    help="For the benchmarks that compare them. Default: each has its own.",
)
given = parser.parse_args()
if unknown := set(given.names) - set(NAMES):
    parser.error(f"no such benchmark: {min(unknown)}")
runs = {name: importlib.import_module(f"benchmarks.{name}").run for name in given.names or NAMES}
fronts = {}
for name, run in runs.items():
    if usual := inspect.signature(run).parameters.get("fronts"):
        known = embed_file.CHOICES if name == "embed_file" else peers.NAMES
        fronts[name] = [each for each in known if each in (given.fronts or usual.default)]

# Ferro cannot be told to listen on loopback alone, so the run moves to where there is nothing else.
if any("Ferro" in each for each in fronts.values()) and not peers.has_only_loopback():
    installs.everything()
    inside = "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *sys.orig_argv
    os.execvp("unshare", ["unshare", "--net", "--map-root-user", *inside])

logging.disable()
most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 65_536, most))
given.out.mkdir(parents=True, exist_ok=True)
# With no password, because librdkafka and plain Faust connect too.
with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch, "kafka"), auth=False) as broker:
    for name, run in runs.items():
        options, results = {"fronts": fronts[name]} if name in fronts else {}, []
        for number in range(given.runs):
            (folder := Path(scratch, f"{name}-{number}")).mkdir()
            # Or a collection of what is already loaded pauses the callers, and counts as latency.
            gc.collect()
            gc.freeze()
            running = run(broker.address, folder, given.seed, given.scale, **options)
            results.append(uvloop.run(running))
            shutil.rmtree(folder, ignore_errors=True)
        alike = zip(*results, strict=True)
        rows = [*map(report.over_rounds, alike)] if given.runs > 1 else results[0]
        print(f"## {name}\n\n{report.tables(rows)}", flush=True)
        result = {"seed": given.seed, "scale": given.scale, "runs": given.runs, "rows": rows}
        (given.out / f"{name}.json").write_text(json.dumps(result, indent=1))
report.write(given.out, NAMES)
print(f"The tables and the chart are in {given.out}")
