"""What the broker's JVM syncs, and when, as its system calls show."""

import asyncio
import re
import shutil
import time
from contextlib import asynccontextmanager

import pytest

from tests.rigs.cluster import CHAT, chat, eventually
from tests.rigs.scenes import RESPONSES, acting
from tests.transport.broker.rig import up, write_settings

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
_SYNC = re.compile(r"([\d.]+) f(?:data)?sync\(\d+<.*/carpool\.(.+)-\d+/\d+\.log>\) += 0 <([\d.]+)>")


class Trace:
    def __init__(self, folder, java):
        self._folder, self._java = folder, java

    def syncs(self, thread):
        """The topic, start and end of each sync by the threads whose names begin so."""
        for file in self._folder.iterdir():
            if found := _SYNC.findall(file.read_text()):
                with open(f"/proc/{self._java.pid}/task/{file.suffix[1:]}/comm") as name:
                    if name.read().startswith(thread):
                        yield from ((t, float(at), float(at) + float(s)) for at, t, s in found)

    def while_writing(self, began, ended):
        """The topics that were synced by a thread that had a producer waiting."""
        syncs = self.syncs("data-plane")
        return {topic for topic, start, end in syncs if began <= start and end <= ended}


@asynccontextmanager
async def traced(java, folder):
    folder.mkdir()
    flags = f"-ff -y -ttt -T -e trace=fsync,fdatasync -p {java.pid} -o".split()
    strace = await asyncio.create_subprocess_exec(
        "strace", *flags, folder / "thread", stderr=asyncio.subprocess.PIPE
    )
    try:
        if b"attached" not in (line := await strace.stderr.readline()):
            pytest.skip(f"This machine does not allow tracing: {line.decode()}")
        yield Trace(folder, java)
    finally:
        if strace.returncode is None:
            strace.terminate()
        await strace.communicate()


async def test_a_promise_is_synced_before_it_is_made_and_nothing_else_waits(home, provider):
    arrivals = {}

    async def note_arrival(call, _):
        arrivals[call.prompt] = time.time()

    async def span_of(work):
        began = time.time()
        await work
        return began, time.time()

    provider.hook = note_arrival
    write_settings(home, provider)
    async with up() as carpool, traced(carpool.java, home / "trace") as trace:
        ordinary = await span_of(carpool.http.post(CHAT, json=chat("ordinary")))
        began, _ = await span_of(carpool.http.post(RESPONSES, json=acting("act")))
        job = await span_of(carpool.submit("job"))
        webhook = await span_of(carpool.deliver("webhook"))

        def in_background():
            return {topic for topic, _, _ in trace.syncs("kafka-scheduler")}

        await eventually(lambda: {"requests", "replies.default"} <= in_background(), 20)
        assert "redo" in trace.while_writing(*job)
        assert "redo" in trace.while_writing(*webhook)
        assert "journal" in trace.while_writing(began, arrivals["act"])
        # A checkpoint may sync the journal meanwhile, but the request does not wait for it.
        assert trace.while_writing(*ordinary) <= {"journal"}
        assert trace.while_writing(0, time.time()) == {"redo", "journal"}
