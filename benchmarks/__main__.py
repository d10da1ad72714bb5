"""Runs the benchmarks on a broker of their own, and writes their tables and a chart."""

import argparse
import gc
import importlib
import json
import logging
import resource
import tempfile
from pathlib import Path

import uvloop

from carpool.transport.broker import Broker

from . import report

NAMES = (
    *("worker", "throughput", "stampede", "ingestion", "embed_file", "quota", "zoo"),
    *("streams", "webhooks", "pipelines", "audit", "interfaces", "scale", "discounts", "tenants"),
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"Default: all of {', '.join(NAMES)}")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--scale", type=float, default=1, help="Below 1 for a quick look.")
parser.add_argument("--out", type=Path, default=Path("build/bench"))
given = parser.parse_args()
if unknown := set(given.names) - set(NAMES):
    parser.error(f"no such benchmark: {min(unknown)}")

logging.disable()
most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 65_536, most))
given.out.mkdir(parents=True, exist_ok=True)
# With no password, because librdkafka and plain Faust connect too.
with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch, "kafka"), auth=False) as broker:
    for name in given.names or NAMES:
        (folder := Path(scratch, name)).mkdir()
        module = importlib.import_module(f"benchmarks.{name}")
        # Or a collection of what is already loaded pauses the callers, and counts as latency.
        gc.collect()
        gc.freeze()
        rows = uvloop.run(module.run(broker.address, folder, given.seed, given.scale))
        print(f"## {name}\n\n{report.tables(rows)}", flush=True)
        result = {"seed": given.seed, "scale": given.scale, "rows": rows}
        (given.out / f"{name}.json").write_text(json.dumps(result, indent=1))
report.write(given.out, NAMES)
print(f"The tables and the chart are in {given.out}")
