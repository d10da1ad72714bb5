"""`ask`: one prompt, and its answer as text."""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ..workflows.text import printable
from .options import Config, DataDir, Tenant, Upstream

commands = typer.Typer()

_KEY = "CARPOOL_API_KEY"
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# As in `schemas`, which takes longer to load than a cached answer takes to arrive.
_MAX_BYTES = 32 * 2**20
_TIMEOUT_S = 30
# The gateway's own word on a missed deadline says more than a socket's.
_PATIENCE_S = 10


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
            help=f"A gateway to ask, with the key in {_KEY}. Default: ask through Kafka.",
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
    question = json.dumps({"model": model, "prompt": text, "temp": temp}, ensure_ascii=False)
    body = question.encode(errors="replace")
    if url:
        answer = _through_gateway(url, body, workload, timeout_s)
    else:
        answer = _through_kafka(body, workload, timeout_s, tenant, config, upstream, data_dir)
    # As bytes, since a runner's locale may be ASCII.
    typer.echo((_inert(answer) if sys.stdout.isatty() else answer).encode())


def _through_gateway(url: str, body: bytes, workload: str | None, timeout_s: float) -> str:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    if not url.lower().startswith(("http://", "https://")):
        _fail("The gateway's URL must begin with http:// or https://")
    key = os.environ.get(_KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        _fail(f"{_KEY} holds characters that no key has")
    headers = {"content-type": "application/json", "x-carpool-timeout-s": str(timeout_s)}
    headers |= {"x-carpool-workload": workload} if workload else {}
    try:
        request = Request(url.rstrip("/").removesuffix("/v1") + "/model", body, headers)
        request.add_unredirected_header("authorization", f"Bearer {key}")
        with urlopen(request, timeout=timeout_s + _PATIENCE_S) as response:
            # A proxy's sign-in page also comes with a 200.
            if "x-carpool-served" not in response.headers:
                _fail("That URL answers, but not as a Carpool gateway")
            return response.read().decode()
    except HTTPError as error:
        hint = f". Set {_KEY}." if error.code == 401 else ""
        _fail(f"HTTP {error.code}: {_message(error.read())}{hint}")
    except (OSError, HTTPException, ValueError) as error:
        _fail(f"No answer from the gateway: {getattr(error, 'reason', error)}")


def _through_kafka(
    body: bytes,
    workload: str | None,
    timeout_s: float,
    tenant: str | None,
    config: Path | None,
    upstream: str | None,
    data_dir: Path | None,
) -> str:
    from ..client.caller import new_id
    from ..schemas.planning import prompts
    from ..workflows.running.config import choose_tenant, data_folder, load_settings
    from ..workflows.running.parts import calling
    from . import process

    async def main() -> str:
        question, settings = prompts.read_question(body), load_settings(config, upstream)
        name = choose_tenant(settings, tenant)
        options = {"tenant": name, "workload": workload, "timeout_s": timeout_s}
        async with calling(settings, data_folder(data_dir), name) as caller:
            plan = prompts.plan_question(
                caller.planner, question, options | {"wait_for_route": False}
            )
            reply = await caller.call(plan, new_id())
        if reply.error:
            _fail(reply.error.message + (f": {_message(reply.content)}" if reply.content else ""))
        return prompts.answer_text(plan, reply.content)

    return process.run(main())


def _message(body: bytes) -> str:
    from ..schemas.dialects.base import error_in

    return str(error_in(body).get("message") or body[:500].decode(errors="replace"))


def _inert(text: str) -> str:
    """A model's words must not drive the terminal."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text)


def _fail(message: str) -> NoReturn:
    typer.echo(f"carpool: {_inert(message)}", err=True)
    raise typer.Exit(1)
