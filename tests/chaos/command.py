"""The command line of a long run: one flag for each field of its script."""

import argparse
import gc
import logging
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import uvloop

from carpool.cli.process import set_up_log


def main(script, run, description):
    parser = argparse.ArgumentParser(description=description)
    for name, default in asdict(script).items():
        kind = (
            {"nargs": "+"} if isinstance(default, list) else {"type": script.__annotations__[name]}
        )
        parser.add_argument(
            f"--{name.replace('_', '-')}", default=default, help="default: %(default)s", **kind
        )
    script = type(script)(**vars(parser.parse_args()))
    sys.stdout.reconfigure(line_buffering=True)
    set_up_log("error")
    logging.disable()
    # The checker holds millions of objects, and a full collection would stall the whole run.
    gc.set_threshold(50_000, 20, 1000)
    folder = Path(tempfile.mkdtemp(prefix="carpool-"))
    print(f"{script}\nLogs, topics and evidence are in {folder}, which is kept if the run fails.")
    result = uvloop.run(run(script, folder))
    print(f"\n{result}\n\n{'PASSED' if result.passed else 'FAILED'}")
    if not result.passed:
        sys.exit(1)
    shutil.rmtree(folder)
