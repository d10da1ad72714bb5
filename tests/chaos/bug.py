"""Loaded into each process of a run.

SIGUSR1 makes one step of a worker's intake raise. SIGUSR2 logs where every task is waiting.
"""

import asyncio
import faulthandler
import gc
import random
import signal
import sys

_STEPS = 60


def _plant(*_):
    from carpool.streams.core.partition import Partition

    usual, countdown = Partition.read, random.randrange(_STEPS)

    def strike(frame, event, _):
        nonlocal countdown
        ours = frame.f_globals.get("__name__", "").startswith("carpool.")
        # On entry to `read` none of its code has run yet, so no real bug could strike there.
        is_a_step = not frame.f_code.co_qualname.endswith(("<genexpr>", "Partition.read"))
        countdown -= event == "call" and ours and is_a_step
        if countdown < 0:
            Partition.read = usual
            raise RuntimeError(f"a planted bug in {frame.f_code.co_qualname}")

    def read(*args, **options):
        sys.setprofile(strike)
        try:
            return usual(*args, **options)
        finally:
            sys.setprofile(None)

    Partition.read = read


signal.signal(signal.SIGUSR1, _plant)


def _show_tasks(*_):
    for task in [each for each in gc.get_objects() if isinstance(each, asyncio.Task)]:
        places, waiting = [], task.get_coro()
        while frame := getattr(waiting, "cr_frame", None):
            places.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
            waiting = waiting.cr_await
        print(" > ".join(places) or repr(task), file=sys.stderr)
    faulthandler.dump_traceback()


signal.signal(signal.SIGUSR2, _show_tasks)
