"""Imports point one way, and nobody pays for what they do not use."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "schemas": set(),
    "client": {"schemas"},
    "dispatch": {"schemas"},
    "gateway": {"client", "schemas"},
    "streams": {"dispatch", "client", "schemas"},
    "cli": {"gateway", "streams", "dispatch", "client", "schemas"},
}
NETWORK = {"aiohttp", "aiokafka", "httpx", "httpx_aiohttp", "socket"}


def imports(part):
    """Each file of a part, with each module that it imports."""
    for path in sorted((ROOT / part).rglob("*.py")):
        file = path.relative_to(ROOT)
        package = ".".join(("carpool", *file.parent.parts))
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((str(file), each.name.split(".")) for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((str(file), [*module.split("."), each.name]) for each in node.names)


def users_of(libraries, parts=MAY_IMPORT):
    return {file for part in parts for file, module in imports(part) if module[0] in libraries}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    allowed = MAY_IMPORT[part] | {part}
    ours = [(file, module[1]) for file, module in imports(part) if module[0] == "carpool"]
    assert ours
    assert [(file, other) for file, other in ours if other not in allowed] == []


def test_libraries_stay_in_their_places():
    assert users_of({"faust", "mode"}) == {"streams/runtime/faust_adapter.py"}
    assert users_of(NETWORK, ["schemas"]) == set()
    assert users_of({"aiokafka"}, ["dispatch"]) == set()
    # These names work only in a checkout: installed, they are under `carpool`.
    assert users_of({*MAY_IMPORT, "tests", "benchmarks"}) == set()


def loaded_by(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def test_help_loads_nothing_heavy():
    loaded = loaded_by("-m", "carpool.cli", "--help")
    assert "typer" in loaded
    assert not loaded & (NETWORK - {"socket"} | {"faust", "pydantic", "jinja2", "rich", "pyarrow"})


def test_the_client_loads_neither_faust_nor_a_web_server():
    loaded = loaded_by("-c", "import carpool.client")
    assert "aiokafka" in loaded
    assert not loaded & {"faust", "mode", "aiohttp"}
