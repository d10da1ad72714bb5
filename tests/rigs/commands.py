"""Running `carpool` as a new user would: in an empty folder, with no key and no settings."""

import asyncio
import os
import re
import signal
import socket
from contextlib import asynccontextmanager, suppress

import psutil
import pytest
from typer.testing import CliRunner

from carpool.cli.main import app
from carpool.transport.broker.jars import cache_dir
from tests.rigs.cluster import CARPOOL, Ran, eventually


def users_own(variable):
    return variable.startswith("CARPOOL_") or variable.endswith("_API_KEY")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder, which also holds the data and temporary folders."""
    jars = cache_dir()
    for variable in [name for name in os.environ if users_own(name)]:
        if variable != "CARPOOL_MAVEN_URL":
            monkeypatch.delenv(variable)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("CARPOOL_CACHE_DIR", str(jars))
    monkeypatch.setenv("CARPOOL_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def invoke(*args, stdin=None):
    """In this process, for commands that start no event loop."""
    result = CliRunner().invoke(app, list(map(str, args)), input=stdin, catch_exceptions=False)
    return Ran(code=result.exit_code, out=result.stdout, err=result.stderr)


class Running:
    """A command in a process of its own."""

    def __init__(self, process):
        self.process = process
        self.out = ""
        self._err = asyncio.create_task(process.stderr.read())

    async def says(self, pattern):
        """Wait until its output matches, and return the match."""
        while not (found := re.search(pattern, self.out)):
            line = await self.process.stdout.readline()
            assert line, (self.out, await self._err)
            self.out += line.decode()
        return found

    async def ended(self):
        self.out += (await self.process.stdout.read()).decode()
        return Ran(code=await self.process.wait(), out=self.out, err=(await self._err).decode())

    async def interrupt(self):
        """Ctrl-C, which a terminal sends to the whole group. Nothing may outlive the command."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        os.killpg(self.process.pid, signal.SIGINT)
        ran = await self.ended()
        assert not [child for child in children if child.is_running()]
        return ran

    async def has_java(self):
        def started():
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(self.process.pid).children()
                return any(child.name() == "java" for child in children)

        await eventually(started)


@asynccontextmanager
async def running(*args, command=CARPOOL, env=None):
    process = await asyncio.create_subprocess_exec(
        *command,
        *map(str, args),
        env=os.environ | (env or {}),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield Running(process)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def run(*args, **options):
    async with running(*args, **options) as command:
        return await command.ended()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
