"""`ask`: one prompt, and its answer as text."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ...workflows.ask import KEY_VARIABLE, NoAnswer, ask_gateway, ask_through_kafka, write_question
from ...workflows.text import printable
from ..options import Config, DataDir, Tenant, Upstream

commands = typer.Typer()

_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# As in `schemas`, which takes longer to load than a cached answer takes to arrive.
_MAX_BYTES = 32 * 2**20
_TIMEOUT_S = 30


@commands.command()
def ask(
    model: Annotated[
        str, typer.Option("--model", "-m", envvar="CARPOOL_MODEL", help="The model, or its alias.")
    ],
    prompt: Annotated[str, typer.Argument(help="Standard input, if piped, follows it.")] = "",
    temp: Annotated[float | None, typer.Option(ge=0, help="0 lets duplicates share.")] = None,
    workload: Annotated[
        str | None, typer.Option(envvar="CARPOOL_WORKLOAD", help="`ci` shares for an hour.")
    ] = None,
    timeout_s: Annotated[float, typer.Option(ge=0, le=86_400, help="Deadline.")] = _TIMEOUT_S,
    url: Annotated[
        str | None,
        typer.Option(
            envvar="CARPOOL_URL",
            help=f"A gateway to ask, with the key in {KEY_VARIABLE}. Default: ask through Kafka.",
        ),
    ] = None,
    tenant: Tenant = None,
    config: Config = None,
    upstream: Upstream = None,
    data_dir: DataDir = None,
) -> None:
    """Ask a model one question.

    git diff | carpool ask -m MODEL "Review this change"
    """
    if url and (tenant or upstream):
        _fail("--tenant and --upstream do not go with a gateway's URL. Its key names the tenant.")
    # An argument that is not UTF-8 would be no valid JSON.
    pieces = os.fsencode(prompt), b"" if sys.stdin.isatty() else sys.stdin.buffer.read(_MAX_BYTES)
    if sum(map(len, pieces)) >= _MAX_BYTES:
        _fail(f"The prompt is over {_MAX_BYTES >> 20} MiB")
    # A diff may well touch a file in another encoding, which should not fail the job.
    text = "\n\n".join(each.decode("utf-8-sig", "replace") for each in pieces if each.strip())
    if not text:
        _fail("Give a prompt as an argument, on standard input, or both")
    if "\0" in text:
        _fail("Standard input is not UTF-8 text. Is it binary, or UTF-16?")
    question = write_question(model=model, prompt=text, temp=temp)
    try:
        if url:
            key = os.environ.get(KEY_VARIABLE, "").strip()
            answer = ask_gateway(question, url=url, key=key, workload=workload, timeout_s=timeout_s)
        else:
            answer = _through_kafka(
                question,
                workload=workload,
                timeout_s=timeout_s,
                tenant=tenant,
                config=config,
                upstream=upstream,
                data_dir=data_dir,
            )
    except NoAnswer as error:
        _fail(str(error))
    # As bytes, since a runner's locale may be ASCII.
    typer.echo((_inert(answer) if sys.stdout.isatty() else answer).encode())


def _through_kafka(
    question: bytes,
    *,
    workload: str | None,
    timeout_s: float,
    tenant: str | None,
    config: Path | None,
    upstream: str | None,
    data_dir: Path | None,
) -> str:
    from ...workflows.running.config import data_folder, load_settings
    from .. import process

    with process.plain_errors():
        settings = load_settings(config, upstream)
    return process.run(
        ask_through_kafka(
            question,
            settings=settings,
            data_dir=data_folder(data_dir),
            tenant=tenant,
            workload=workload,
            timeout_s=timeout_s,
        )
    )


def _inert(text: str) -> str:
    """A model's words must not drive the terminal."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text)


def _fail(message: str) -> NoReturn:
    typer.echo(f"carpool: {_inert(message)}", err=True)
    raise typer.Exit(1)
