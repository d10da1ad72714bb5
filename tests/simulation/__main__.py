"""`make simulate ARGS='FIRST COUNT'` runs these seeds, and names each one that fails."""

import argparse
import sys
import traceback

from .story import Story

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("first", type=int, nargs="?", default=0)
parser.add_argument("count", type=int, nargs="?", default=20_000)
given = parser.parse_args()

failures = 0
for seed in range(given.first, given.first + given.count):
    try:
        Story(seed).run()
    except Exception as error:
        failures += 1
        print(f"seed {seed}: {error!r}")
        if given.count == 1:
            traceback.print_exc()
print(f"{failures} of {given.count} seeds failed")
sys.exit(bool(failures))
