"""Runs the simulator in a process of its own, until SIGINT or SIGTERM."""

import argparse
import asyncio
import signal

import uvloop

from ..workflows.simulator.server import Simulator


async def _serve(simulator: Simulator) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with simulator:
        print(simulator.url, flush=True)
        await stopping.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m carpool.cli.simulator",
        description="Serve a simulated OpenAI and Gemini on loopback, and print its URL.",
        argument_default=argparse.SUPPRESS,
    )
    for name, kind, meaning in (
        ("port", int, "default: a free one"),
        ("dimensions", int, "of vectors"),
        ("max-inputs", int, "in one embeddings call"),
        ("latency-s", float, "before each answer"),
        ("chunk-interval-s", float, "between a stream's events"),
        ("calls-per-s", float, "past this, 429"),
        ("burst", float, "calls allowed at once"),
        ("tokens-per-min", float, "past this, 429"),
    ):
        parser.add_argument(f"--{name}", type=kind, help=meaning)
    parser.add_argument("--retry-after-s", type=_seconds_or_none, help="seconds, or 'none'")
    parser.add_argument("--rate-headers", action="store_true", help="send x-ratelimit-* headers")
    parser.add_argument("--models", nargs="+", help="the names to list")
    parser.add_argument("--api-key", help="refuse calls without this key")
    # Nothing outside this process could read the recorded calls.
    uvloop.run(_serve(Simulator(record=False, **vars(parser.parse_args()))))


def _seconds_or_none(text: str) -> float | None:
    return None if text == "none" else float(text)


if __name__ == "__main__":
    main()
