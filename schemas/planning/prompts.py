"""One question and its answer as plain text, for callers that name only a model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..bodies import fingerprint
from ..bodies.lenient import NOT_JSON, read_json, well_formed
from ..dialects.generation import Reading
from ..dialects.values import obj
from ..errors import Refusal, describe
from ..events import wire
from ..events.public import Name
from .plan import Plan
from .planner import Planner

# A CI job should not hang for the ten minutes that a long generation may take.
TIMEOUT_S = 30


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: Name
    prompt: str = Field(min_length=1)
    temp: float | None = Field(default=None, ge=0, allow_inf_nan=False)


def read_question(body: bytes) -> Question:
    try:
        return Question.model_validate(fingerprint.parse(body))
    except ValidationError as error:
        raise Refusal(
            "invalid_request", f"{describe(error)}. Send model, prompt and temp"
        ) from None


def plan_question(planner: Planner, question: Question, options: Mapping[str, Any]) -> Plan:
    if options.get("timeout_s") is None:
        options = {**options, "timeout_s": TIMEOUT_S}
    resolved = planner.resolve_options(wire.write_options(options))
    dialect = planner.dialect_for(resolved.tenant, question.model)
    url, body = dialect.prompt(question.model, question.prompt, question.temp)
    return planner.plan(
        wire.write_options({**options, "url": url, "rendered": "text"}), wire.encode(body)
    )


def answer_text(plan: Plan, body: bytes) -> str:
    """The text of a provider's answer. Raises Refusal unless it is known to be complete."""
    reading = Reading()
    with suppress(*NOT_JSON):
        data = obj(read_json(body))
        plan.target.generation.read(reading, data, streamed=False)
        reading.failed |= bool(data.get("error"))
    text = reading.texts.get(0, "")
    # Plain text cannot say how it ended, and a script would take half an answer for all of it.
    if not text.strip():
        raise Refusal("bad_answer", "The model gave no text: it refused, failed or was cut off")
    if not reading.complete:
        raise Refusal("bad_answer", "The model did not finish its answer")
    return well_formed(text)
