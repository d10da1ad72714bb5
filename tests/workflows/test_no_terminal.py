"""A program can import any workflow: none of them reads, prints or exits."""

import ast
from pathlib import Path

import pytest

WORKFLOWS = Path(__file__).parents[2] / "workflows"
TERMINAL = {"typer", "click", "rich", "argparse", "cli", "sys"}
BUILTINS = {"print", "input", "exit", "quit", "SystemExit"}
# Ending the process on a broken invariant is its purpose, and a program must ask for it.
MAY_EXIT = {"running/safeguards.py"}


def terminal_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
            yield from TERMINAL.intersection(".".join(modules).split("."))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in BUILTINS:
            yield node.func.id
        elif isinstance(node, ast.Attribute) and node.attr == "_exit":
            yield node.attr


def test_no_workflow_uses_the_terminal():
    found = {
        (path.relative_to(WORKFLOWS).as_posix(), use)
        for path in WORKFLOWS.rglob("*.py")
        for use in terminal_uses(path.read_bytes())
    }
    assert found == {(name, "_exit") for name in MAY_EXIT}


@pytest.mark.parametrize(
    "source", ["import typer", "from ...cli import process", "from ... import cli", "print(1)"]
)
def test_the_check_sees_a_use(source):
    assert list(terminal_uses(source))
