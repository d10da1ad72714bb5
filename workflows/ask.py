"""One prompt, and its answer as text.

Loading Kafka's client takes longer than a cached answer does, so imports are made where needed.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..schemas.settings.models import Settings

KEY_VARIABLE = "CARPOOL_API_KEY"
# The gateway's own word on a missed deadline says more than a socket's.
_PATIENCE_S = 10


class NoAnswer(Exception):
    """The question was refused, failed, or never arrived. The message says which."""


def write_question(*, model: str, prompt: str, temp: float | None = None) -> bytes:
    question = {"model": model, "prompt": prompt, "temp": temp}
    return json.dumps(question, ensure_ascii=False).encode(errors="replace")


def ask_gateway(
    question: bytes, *, url: str, key: str = "", workload: str | None = None, timeout_s: float
) -> str:
    """Ask over HTTP, and block until the answer's text is here. Raises NoAnswer."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    if not url.lower().startswith(("http://", "https://")):
        raise NoAnswer("The gateway's URL must begin with http:// or https://")
    if not (key.isascii() and key.isprintable()):
        raise NoAnswer(f"{KEY_VARIABLE} holds characters that no key has")
    headers = {"content-type": "application/json", "x-carpool-timeout-s": str(timeout_s)}
    headers |= {"x-carpool-workload": workload} if workload else {}
    try:
        request = Request(url.rstrip("/").removesuffix("/v1") + "/model", question, headers)
        request.add_unredirected_header("authorization", f"Bearer {key}")
        with urlopen(request, timeout=timeout_s + _PATIENCE_S) as response:
            # A proxy's sign-in page also comes with a 200.
            if "x-carpool-served" not in response.headers:
                raise NoAnswer("That URL answers, but not as a Carpool gateway")
            return response.read().decode()
    except HTTPError as error:
        hint = f". Set {KEY_VARIABLE}." if error.code == 401 else ""
        raise NoAnswer(f"HTTP {error.code}: {_message(error.read())}{hint}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise NoAnswer(f"No answer from the gateway: {getattr(error, 'reason', error)}") from None


async def ask_through_kafka(
    question: bytes,
    *,
    settings: Settings,
    data_dir: Path,
    tenant: str | None = None,
    workload: str | None = None,
    timeout_s: float,
) -> str:
    """Ask the Carpool that is running, or else one that is started for this question.

    Raises NoAnswer, or SetupError or Refusal if the question cannot be sent.
    """
    from ..client.caller import new_id
    from ..schemas.planning import prompts
    from .running.config import choose_tenant
    from .running.parts import calling

    parsed = prompts.read_question(question)
    tenant = choose_tenant(settings, tenant)
    options = {
        "tenant": tenant,
        "workload": workload,
        "timeout_s": timeout_s,
        "wait_for_route": False,
    }
    async with calling(settings, data_dir, tenant) as caller:
        plan = prompts.plan_question(caller.planner, parsed, options)
        reply = await caller.call(plan, new_id())
    if reply.error:
        detail = f": {_message(reply.content)}" if reply.content else ""
        raise NoAnswer(reply.error.message + detail)
    return prompts.answer_text(plan, reply.content)


def _message(body: bytes) -> str:
    from ..schemas.dialects.values import error_in

    return str(error_in(body).get("message") or body[:500].decode(errors="replace"))
