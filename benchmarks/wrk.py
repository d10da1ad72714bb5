"""Chat requests from wrk, as fast as a front takes them."""

import asyncio
import json
from pathlib import Path
from typing import NamedTuple

from tests.rigs.cluster import CHAT

from . import installs


class Load(NamedTuple):
    name: str
    duplicates: float = 0
    size: int = 600
    keys: str = "uniform"
    connections: int = 64
    sampled: bool = False  # It has no temperature, so its answer is never shared.
    corpus: Path | None = None  # Text for the prompts. Without it they are one word, repeated.


async def wrk(front, load, name, seconds):
    """`name` begins each prompt, and its first digits are the seed."""
    opening = f'{{"model":"{front.chat_model}",' + ("" if load.sampled else '"temperature":0,')
    process = await asyncio.create_subprocess_exec(
        *(installs.program("wrk"), "-t1", f"-c{load.connections}", f"-d{seconds}s"),
        *(f"--header={header}: {value}" for header, value in front.all_headers.items()),
        *("--timeout=30s", "-s", Path(__file__).with_name("load.lua"), front.urls[0] + CHAT, "--"),
        *(name, str(load.duplicates), str(load.size - 100), load.keys, opening, load.corpus or ""),
        stdout=asyncio.subprocess.PIPE,
    )
    return json.loads((await process.communicate())[0].splitlines()[-1])
