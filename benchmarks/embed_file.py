"""`carpool embed` beside a script and two libraries: JSONL to Parquet, with 30% repeats.

Run alone, as `python -m benchmarks.embed_file`, it lets you choose cases, tools and sizes.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import psutil
import pyarrow.parquet

from carpool.workflows.disk.usage import size_of
from carpool.workflows.simulator import tokens_in
from tests.rigs.cluster import eventually

from . import installs, peers, report
from .embed_provider import DIMENSIONS, vector_of
from .rig import family, free_port, server, text

# Each case, with its rows.
CASES = {"cold": 500_000, "running": 100_000, "quota": 100_000, "next-night": 100_000}
TOOLS = ("Carpool", "script", "lm-deluge", "Baseten")
CHOICES = (*TOOLS, peers.RELEASED)
_CARPOOLS = ("Carpool", peers.RELEASED)
MODEL = "text-embedding-3-small"
TPM = 10_000_000
REPEATS = 0.3
TEXT_BYTES = 400
_EMBEDDERS = Path(__file__).with_name("embedders.py")


def _texts(seed, rows):
    chance = random.Random(seed)
    texts = [text(seed, number, TEXT_BYTES) for number in range(round(rows * (1 - REPEATS)))]
    texts += chance.choices(texts, k=rows - len(texts))
    chance.shuffle(texts)
    return texts


def _mb(size):
    return round(size / 2**20)


async def _watch(pid):
    """Until cancelled: the most memory that a program's Python and its Java each held."""
    peaks = {"python": 0, "java": 0}
    with suppress(asyncio.CancelledError):
        while True:
            with suppress(psutil.Error):
                for process in family(pid):
                    kind = "java" if process.name() == "java" else "python"
                    peaks[kind] = max(peaks[kind], process.memory_info().rss)
            await asyncio.sleep(0.25)
    return peaks


class Bench:
    def __init__(self, folder, url, session):
        self._folder, self._url, self._session = folder, url, session
        self._source, self._out = folder / "texts.jsonl", folder / "vectors.parquet"
        self.data_dir, self._config = folder / "data", folder / "carpool.toml"
        self._env = {"CARPOOL_CONFIG": str(self._config), "CARPOOL_DATA_DIR": str(self.data_dir)}

    def prepare(self, texts, tpm=0):
        """Apart from the quota, Carpool's settings are the defaults."""
        self._texts, self._tpm = texts, tpm
        with self._source.open("w") as file:
            file.writelines(f"{json.dumps({'id': n, 'text': t})}\n" for n, t in enumerate(texts))
        limit = f"tpm = {tpm}\n" if tpm else ""
        self._config.write_text(f'[routes.main]\nbase_url = "{self._url}/v1"\n{limit}')

    @asynccontextmanager
    async def carpool_up(self, tool):
        log = self._folder / "up.log"
        with log.open("w") as file:
            process = await asyncio.create_subprocess_exec(
                *peers.command_of(tool),
                "up",
                "--port",
                "0",
                env=os.environ | self._env,
                stdout=file,
                stderr=file,
            )
        try:
            await eventually(lambda: "ready at" in log.read_text(), 180)
            yield
        finally:
            process.terminate()
            await process.wait()

    async def embed(self, tool):
        """The whole command, from its start to a finished file, which is then checked."""
        if tool in _CARPOOLS:
            given = self._source, "--model", MODEL, "--out", self._out
            command = *peers.command_of(tool), "embed", *given
        else:
            given = tool, self._source, self._out, self._url, MODEL, self._tpm
            command = installs.environment("embedders") / "python", _EMBEDDERS, *given
        await self._session.post(f"{self._url}/_reset", json={"tpm": self._tpm})
        os.sync()  # Or this run would wait for the last one's writes.
        began, pipe = time.time(), asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *map(str, command), env=os.environ | self._env, stdout=pipe, stderr=pipe
        )
        watching = asyncio.create_task(_watch(process.pid))
        _, errors = await process.communicate()
        ended = time.time()
        watching.cancel()
        assert process.returncode == 0, errors.decode()[-3000:]
        async with self._session.get(f"{self._url}/_stats") as response:
            stats = await response.json()
        self._check()
        self._out.unlink()
        return stats | {
            "seconds": ended - began,
            "calling_s": ended - (stats["first_call_at"] or ended),
            "peaks": await watching,
        }

    def _check(self):
        count = 0
        for batch in pyarrow.parquet.ParquetFile(self._out).iter_batches(1024):
            places = range(count, count := count + len(batch))
            assert batch["id"].to_pylist() == list(places)
            wanted = b"".join(vector_of(self._texts[place]) for place in places)
            assert batch["embedding"].flatten().to_numpy().tobytes() == wanted
        assert count == len(self._texts)


async def _race(bench, case, texts, tools):
    tpm, runs = TPM if case == "quota" else 0, {}
    bench.prepare(texts, tpm)
    for tool in tools:
        if tool in _CARPOOLS and case != "cold":
            async with bench.carpool_up(tool):
                runs[tool] = await bench.embed(tool)
        else:
            runs[tool] = await bench.embed(tool)
        shutil.rmtree(bench.data_dir, ignore_errors=True)
    script_s = runs.get("script", {}).get("seconds")
    for tool, ran in runs.items():
        row = {
            "case": case,
            "rows": len(texts),
            "tool": tool,
            "seconds": round(ran["seconds"], 1),
            "times the script": script_s and round(ran["seconds"] / script_s, 2),
            "texts billed": ran["texts"],
            "calls": ran["calls"],
            "peak MB": _mb(ran["peaks"]["python"]),
            "Java's peak MB": _mb(ran["peaks"]["java"]) or None,
        }
        if tpm:
            # From the first call to the end, against the time that the distinct texts must take.
            floor_s = 60 * sum(map(tokens_in, set(texts))) / tpm
            row["429s"] = ran["refused"]
            row["over the floor %"] = round(100 * (ran["calling_s"] / floor_s - 1), 1)
        yield row


async def _next_night(bench, texts, seed, tool):
    """Each run starts its own Carpool. Sizes are in units of the distinct vectors' bytes."""
    edited = [
        each if n % 100 else text(f"{seed}-edit", n, TEXT_BYTES) for n, each in enumerate(texts)
    ]
    raw_bytes, held = len(set(texts)) * DIMENSIONS * 4, 0
    for night, own in (("first night", texts), ("next night, 1% edited", edited)):
        bench.prepare(own)
        ran = await bench.embed(tool)
        before, held = held, size_of(bench.data_dir)
        yield {
            "case": night,
            "rows": len(own),
            "tool": tool,
            "seconds": round(ran["seconds"], 1),
            "billed % of rows": round(100 * ran["texts"] / len(own), 2),
            "data folder MB": _mb(held),
            "times the vectors": round(held / raw_bytes, 2),
            "grew by": round((held - before) / raw_bytes, 2),
        }
    shutil.rmtree(bench.data_dir)


async def run(kafka, folder, seed, scale=1, *, cases=CASES, fronts=TOOLS):
    """Carpool uses its embedded broker here, and not `kafka`."""
    port, figures = free_port(), []
    provider = sys.executable, "-m", "benchmarks.embed_provider", port
    async with server(folder / "provider.log", port, *provider), aiohttp.ClientSession() as session:
        bench = Bench(folder, f"http://127.0.0.1:{port}", session)
        for case, rows in cases.items():
            texts = _texts(seed, max(1000, round(rows * scale)))
            if case == "next-night":
                for tool in (each for each in fronts if each in _CARPOOLS):
                    figures += [row async for row in _next_night(bench, texts, seed, tool)]
            else:
                figures += [row async for row in _race(bench, case, texts, fronts)]
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embed_file", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tools", nargs="+", choices=CHOICES, default=TOOLS)
    parser.add_argument("--rows", type=int, help="Default: each case has its own number.")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    chosen = {case: given.rows or CASES[case] for case in given.cases}
    with tempfile.TemporaryDirectory() as scratch:
        running = run(None, Path(scratch), given.seed, cases=chosen, fronts=given.tools)
        print(report.tables(asyncio.run(running)))
