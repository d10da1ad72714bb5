"""The manual agrees with the code. Each page's own examples run with that topic's tests."""

import re
import shlex
import tomllib
from pathlib import Path
from textwrap import dedent

import pytest
import typer

from carpool.cli.main import app
from carpool.schemas.settings.policy import Sharing
from carpool.workflows.running.config import validated
from carpool.workflows.running.misspellings import tables
from docs.generate import pages

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    [*ROOT.glob("*.md"), *(p for d in ("docs", "examples") for p in (ROOT / d).rglob("*.md"))]
)
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, *languages):
    return [dedent(text) for name, text in FENCED.findall(page.read_text()) if name in languages]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_references_are_current():
    stale = [path.name for path, text in pages().items() if path.read_text() != text]
    assert not stale, "Run `make docs`"


def test_every_setting_is_described():
    fields = [(table, *each) for table, model in tables() for each in model.model_fields.items()]
    bare = [(table, name) for table, name, field in fields if not field.description]
    assert [each for each in bare if each[1] not in Sharing.model_fields] == []


@each_page
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_toml_blocks_are_valid_settings(page):
    for block in blocks(page, "toml"):
        validated(tomllib.loads(block))


def command_lines(text):
    """The arguments of each `carpool` command, up to a pipe, a redirection or a comment."""
    start = r"(?:^ *(?:\$ )?(?:\w+=\S+ )*|[|&;] |\$\(|run: |bin/)carpool (.*)"
    for line in re.findall(start, text.replace("\\\n", " "), re.MULTILINE):
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in lexer:
            if word and not word.strip(lexer.punctuation_chars):
                break
            words.append(word)
        yield words


def problem_with(words):
    """Unknown commands and flags, and flags without a value. Files need not exist."""
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        if words[0] not in command.commands:
            return None if command.invoke_without_command else f"No command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    try:
        _, extra, _ = command.make_parser(typer.Context(command)).parse_args(list(words))
    except Exception as error:
        return repr(error)
    return f"Extra arguments {extra}" if extra else None


@each_page
def test_command_lines_parse(page):
    shell = "\n".join(blocks(page, "sh", "bash", "shell", "console", "yaml", ""))
    inline = "\n".join(re.findall(r"`(carpool [^`\n]+)`", prose(page)))
    problems = [(words, problem_with(words)) for words in command_lines(f"{shell}\n{inline}")]
    # A sentence may name a flag without its value.
    named = [words for words in command_lines(inline) if not problem_with([*words, "VALUE"])]
    assert [(words, why) for words, why in problems if why and words not in named] == []


@pytest.mark.parametrize("line", ["upp", "up --prot 1", "up --port", "up now"])
def test_a_wrong_command_line_would_be_noticed(line):
    (words,) = command_lines(f"KEY=1 carpool {line} > log")
    assert problem_with(words)
