"""The commands and settings in docs/ingestion.md and docs/embeddings.md."""

import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from carpool.schemas.settings.models import Settings
from carpool.workflows.simulator import answer_for
from tests.rigs.cluster import said
from tests.rigs.commands import run
from tests.workflows.ingest.rig import jsonl, on_the_shared_loop, vectors_for

ROOT = Path(__file__).parents[3]


def blocks(language):
    page = "".join((ROOT / "docs" / f"{n}.md").read_text() for n in ("ingestion", "embeddings"))
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_its_settings_are_valid():
    for text in (*blocks("toml"), (ROOT / "examples" / "rag" / "carpool.toml").read_text()):
        assert Settings.model_validate(tomllib.loads(text)).routes["main"].base_url


@on_the_shared_loop
@pytest.mark.long
async def test_its_commands_run(rig):
    folder = rig.cluster.folder
    (folder / "texts.csv").write_text("id,text\na,First\nb,Second\n")
    (folder / "requests.jsonl").write_text(*blocks("json"))
    for line in "".join(blocks("sh")).splitlines():
        program, *words = shlex.split(line)
        if program == "echo":
            (folder / words[2]).write_text(words[0])
            continue
        ran = await rig.cluster.cli(*words)
        assert ran.code == 0, ran.err
    rows = jsonl(folder / "vectors.jsonl")
    assert [row["id"] for row in rows] == ["a", "b"]
    assert [row["embedding"] for row in rows] == vectors_for(["First", "Second"])
    (answer,) = jsonl(folder / "answers.jsonl")
    assert said(answer["response"]["body"]) == answer_for("Define entropy")


@on_the_shared_loop
async def test_its_python_runs(rig):
    ran = await run("-c", *blocks("python"), command=[sys.executable], env=rig.cluster.env)
    assert ran.out.startswith(f"(2, 8) {answer_for('Describe tea')}"), ran.err
