"""Imports point one way, and nobody pays for what they do not use."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "schemas": set(),
    "transport": {"schemas"},
    "dispatch": {"schemas"},
    "client": {"transport", "schemas"},
    "gateway": {"client", "transport", "schemas"},
    "streams": {"dispatch", "transport", "schemas"},
    "workflows": {"gateway", "streams", "client", "dispatch", "transport", "schemas"},
    "cli": {"workflows", "gateway", "streams", "client", "dispatch", "transport", "schemas"},
}
# All that the core may use from outside Carpool. None of it does I/O or knows the time.
PURE = {
    *("__future__", "abc", "array", "base64", "collections", "contextlib", "dataclasses", "enum"),
    *("functools", "heapq", "io", "itertools", "math", "msgspec", "re", "typing"),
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


def module_graph():
    """For each of Carpool's modules, those that it imports anywhere in its text."""
    found = [each for part in MAY_IMPORT for each in imports(part)]
    graph = {file: set() for file, _ in found}
    for file, (top, *names) in found:
        while top == "carpool" and names:
            path = "/".join(names)
            known = [
                each for each in (f"{path}.py", f"{path}/__init__.py") if (ROOT / each).exists()
            ]
            if known:
                graph[file].add(known[0])
                break
            names.pop()
    return graph


def test_no_module_imports_itself_however_indirectly():
    graph = module_graph()
    assert "streams/core/router.py" in graph["streams/core/partition.py"]
    TopologicalSorter(graph).prepare()  # Its error names the circle.


def test_the_core_has_no_io_and_no_clock():
    used = list(imports("streams/core"))
    assert {module[0] for _, module in used} - {"carpool"} <= PURE
    ours = {".".join(module[1:3]) for _, module in used if module[0] == "carpool"}
    assert {name for name in ours if not name.startswith("schemas.")} == {
        "streams.core",
        "dispatch.call",
    }
    for path in (ROOT / "streams/core").rglob("*.py"):
        names = {
            node.id for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Name)
        }
        assert not names & {"open", "print", "input"}, path


def test_libraries_stay_in_their_places():
    folders = {file.rpartition("/")[0] for file in users_of({"faust", "mode"})}
    assert folders == {"streams/runtime/faust_adapter"}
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
