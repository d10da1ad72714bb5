"""The peers and the last release, each installed once into the user's cache folder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from platformdirs import user_cache_path

from carpool.transport.broker import jars
from tests.upgrade.releases import RELEASE, unpack

HOME = user_cache_path("carpool") / "peers"
_BENTO = "github.com/warpstreamlabs/bento@v1.20.0"
_PACKAGES = {
    "litellm": ["litellm[proxy]==1.108.22"],
    "gateways": ["ferrogw==1.5.10", "tensorzero==2026.6.0"],
    "embedders": ["lm-deluge==0.0.168", "baseten-performance-client==0.1.16", "numpy", "pyarrow"],
}
# With a newer node-server, Portkey fails streams and embeddings.
_PORTKEY = {
    "dependencies": {"@portkey-ai/gateway": "1.15.2"},
    "overrides": {"@hono/node-server": "1.13.8"},
}
# What the release's own benchmarks import.
_RELEASE_TOOLS = "confluent-kafka", "openai", "psutil", "standardwebhooks", "tomli-w"


def _once(name, install):
    """The folder that `install` has filled. One that it left unfinished is filled again."""
    folder = HOME / name
    if not (done := folder / ".installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        install(folder)
        done.touch()
    return folder


def _run(folder, *command):
    subprocess.run(command, check=True, cwd=folder)


def _pip(folder, *arguments):
    _run(folder, sys.executable, "-m", "venv", ".")
    _run(folder, folder / "bin/pip", "install", "--quiet", *arguments)


def environment(name):
    """The folder of a Python environment's programs."""
    return _once(name, lambda folder: _pip(folder, *_PACKAGES[name])) / "bin"


def program(name):
    """Needs micromamba on the PATH."""

    def install(folder):
        programs = "nginx", "redis-server", "wrk"
        _run(
            folder,
            "micromamba",
            "create",
            "-qy",
            "-p",
            folder / "env",
            "-c",
            "conda-forge",
            *programs,
        )

    return next(_once("programs", install).glob(f"env/*bin/{name}"))


def portkey():
    """Its script. Needs npm on the PATH."""

    def install(folder):
        (folder / "package.json").write_text(json.dumps(_PORTKEY))
        _run(folder, "npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--silent")

    return _once("portkey", install) / "node_modules/@portkey-ai/gateway/build/start-server.js"


def bento():
    """The program, or None without Go."""

    def install(folder):
        shutil.copytree(Path(__file__).with_name("bento"), folder, dirs_exist_ok=True)
        (folder / "go.mod").write_text("module peer\n")
        _run(folder, "go", "get", _BENTO)
        _run(folder, "go", "build", "-mod=mod", "-o", "bento", ".")

    return _once("bento", install) / "bento" if shutil.which("go") else None


def release():
    """The release's interpreter, with the versions that it pinned, and the folder of its source."""

    def install(folder):
        unpack(RELEASE, folder / "source")
        _pip(folder, "-c", "source/constraints.txt", "./source[parquet]", *_RELEASE_TOOLS)
        fetch = "from carpool.streams.broker import jars; jars.fetch(lambda: None)"
        _run(folder, folder / "bin/python", "-c", fetch)

    folder = _once(f"carpool-{RELEASE}", install)
    return folder / "bin/python", folder / "source"


def everything():
    """For a run that will have no network."""
    for name in _PACKAGES:
        environment(name)
    program("wrk")
    portkey()
    bento()
    release()
    jars.fetch(lambda: None)
