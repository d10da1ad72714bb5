"""Carpool as a user gets it: in a new environment, with the newest dependencies that it allows.

CARPOOL_TEST_PYTHON names another interpreter to install it for.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urljoin

import aiohttp
import pytest
from uv import find_uv_bin

from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import CHAT, Cluster, chat, said
from tests.rigs.commands import home as home
from tests.rigs.commands import run, running

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("CARPOOL_TEST_PYTHON", sys.executable)
PARTS = ("schemas", "transport", "dispatch", "streams", "client", "gateway", "workflows", "cli")
UV = (find_uv_bin(), "--system-certs")


def sh(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def files_of(folder):
    paths = (path for part in PARTS for path in (folder / part).rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if "__pycache__" not in path.parts}


def from_wheel(source, venv):
    """With uv, which is quick enough for every run."""
    sh(*UV, "build", "--wheel", "--python", PYTHON, cwd=source)
    sh(*UV, "venv", "--python", PYTHON, venv)
    sh(*UV, "pip", "install", "--python", venv, *source.glob("dist/*.whl"))


def from_sdist(source, venv):
    sh(*UV, "build", "--sdist", "--python", PYTHON, cwd=source)
    with_pip(venv, *source.glob("dist/*.tar.gz"))


def from_git(source, venv):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        sh(*git, *step, cwd=source)
    with_pip(venv, f"git+{source.as_uri()}")


def with_pip(venv, requirement):
    sh(PYTHON, "-m", "venv", venv)
    sh(venv / "bin/python", "-m", "pip", "install", requirement)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "install",
    [from_wheel, *(pytest.param(each, marks=pytest.mark.long) for each in (from_sdist, from_git))],
)
async def test_an_installed_carpool_works_beside_a_users_own_packages(
    install, home, kafka, provider
):
    source, venv = home / "source", home / "venv"
    for part in PARTS:
        shutil.copytree(ROOT / part, source / part, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    wanted = files_of(source)
    install(source, venv)
    shutil.rmtree(source)

    (packages,) = venv.glob("lib/python*/site-packages")
    assert files_of(packages / "carpool") == wanted
    assert files_of(packages) == set()
    for part in PARTS:
        (home / part).mkdir()
        (home / part / "__init__.py").write_text("mine = True")
    installed = {"command": [venv / "bin/carpool"], "env": {"PYTHONPATH": str(home)}}
    sh(venv / "bin/python", "-c", "import carpool.client, schemas; assert schemas.mine")

    await check_demo(installed)
    assert not list((home / "tmp").glob("carpool-*"))
    async with Cluster(kafka, provider.url, home, workers=0, gateways=0):
        await check_up(installed)


async def check_demo(installed):
    ran = await run("demo", "--json", **installed)
    assert ran.code == 0, ran.err
    assert "Warning" not in ran.err
    report = json.loads(ran.out)
    assert report["simulated"]
    for name, burst in report["bursts"].items():
        direct, shared = burst["direct"], burst["carpool"]
        assert (shared["answered"], shared["wrong"]) == (burst["requests"], 0)
        assert shared["usd_per_1000"] < direct["usd_per_1000"]
        # No two questions about the documents are equal, so those save money and no calls.
        assert name == "documents" or shared["calls"] < burst["requests"] <= direct["calls"]
    assert report["bursts"]["duplicates"]["carpool"]["calls"] == 10


async def check_up(installed):
    async with running("up", "--port", 0, **installed) as up:
        url = (await up.says(r"Dashboard +(\S+)"))[1]
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            answer = await http.post(urljoin(url, CHAT), json=chat("Hello"))
            assert said(await answer.json()) == answer_for("Hello")
            page = await (await http.get(url)).text()
            assets = re.findall(r'(?:src|href)="([^":#]+)"', page)
            assert assets
            for asset in assets:
                assert await (await http.get(urljoin(url, asset))).read()
        ran = await up.interrupt()
    assert ran.code == 0, ran.err
    assert {json.loads(line)["level"] for line in ran.err.splitlines()} <= {"info"}
