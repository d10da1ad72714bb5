"""Installing a release from git history, and running it or today's code on one data folder."""

import asyncio
import subprocess
import sys
import sysconfig
import tarfile
import venv
from contextlib import asynccontextmanager, suppress
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import psutil
import tomli_w

from carpool.schemas.settings.models import Settings
from carpool.transport.connection import Connection
from carpool.transport.session import Session
from tests.rigs.cluster import Cluster
from tests.rigs.commands import run, running

ROOT = Path(__file__).parents[2]
RELEASE, VERSION = "797ed41", "0.1.0"
# Those of the release, which are not all of today's.
PACKAGES = ("schemas", "client", "dispatch", "streams", "gateway", "cli")


def unpack(commit, folder, paths=()):
    archive = subprocess.check_output(["git", "archive", commit, *paths], cwd=ROOT)
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def install(commit, folder):
    """The command of that commit, in an environment that shares only other people's packages."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    site = folder / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    unpack(commit, site / "carpool", PACKAGES)
    # A folder named this way has its packages imported, but not its editable installs.
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    names = ", ".join(f"carpool.{name}" for name in PACKAGES)
    program = f"import {names}\nfor each in {names}: print(each.__file__)"
    found = subprocess.check_output([python, "-I", "-c", program], text=True).splitlines()
    assert found == [str(site / "carpool" / name / "__init__.py") for name in PACKAGES]
    return str(python), "-I", "-m", "carpool.cli"


class Up(Cluster):
    """`carpool up` with its own broker, and a cluster's ways to reach it."""

    def __init__(self, command, process, url, settings, stack, http):
        self.command, self._process, self.http = command, process, http
        self.settings, self.connection = settings, Connection(settings.kafka)
        self.topics = self.connection.topics
        self.gateways = [SimpleNamespace(url=url)]
        self._stack, self._outbox, self._control = stack, None, None

    async def cli(self, *args):
        ran = await run(*args, command=self.command)
        assert ran.code == 0, ran
        return ran.out

    async def kill(self):
        """`kill -9` of Carpool and of its broker."""
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self._process.pid)
            children = parent.children(recursive=True)
            for each in (parent, *children):
                each.kill()
            await self._process.wait()
            await asyncio.to_thread(psutil.wait_procs, children, timeout=5)


@asynccontextmanager
async def up(command, values):
    """Run it in the working folder. Leaving kills it."""
    Path("carpool.toml").write_text(tomli_w.dumps(values))
    async with Session() as stack:
        started = await stack.enter_async_context(running("up", "--port", 0, command=command))
        url = (await started.says(r"ready at (\S+)"))[1]
        address = (await started.says(r"Kafka +(\S+:\d+)"))[1]
        kafka = values["kafka"] | {"bootstrap_servers": address}
        settings = Settings.model_validate(values | {"kafka": kafka})
        http = await stack.enter_async_context(aiohttp.ClientSession())
        carpool = Up(
            command=command,
            process=started.process,
            url=url,
            settings=settings,
            stack=stack,
            http=http,
        )
        stack.push_async_callback(carpool.kill)
        yield carpool
