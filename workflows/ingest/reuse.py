"""Which rows share an answer, within a run and from one run to the next."""

from __future__ import annotations

from contextlib import suppress

from ...schemas.bodies import fingerprint
from ...schemas.bodies.lenient import NOT_JSON, read_json
from ...schemas.dialects.generation import Generation, Reading
from ...schemas.dialects.values import obj
from ...schemas.planning.plan import Plan

KEY_CHARS = 32


def key_of(plan: Plan, row_id: object) -> str:
    """The request's id. Rows that may share an answer have the same one, in every run."""
    own = fingerprint.digest(row_id)[:KEY_CHARS] if plan.unshared else ""
    return f"{plan.fingerprint[:KEY_CHARS]}{own}{'v' if plan.inputs else ''}"


def is_lasting(plan: Plan) -> bool:
    """Whether the next run may use this request's answer, if its row has not changed.

    Being sampled does not stop that, since the answer stays with its own row. Vectors are left to
    the workers' store, which notices a model that has changed.
    """
    endpoint, sharing = plan.target.endpoint, plan.resolved.sharing
    if not isinstance(endpoint, Generation) or not sharing.cache_ttl_s:
        return False
    if plan.ttl_s:
        return True
    if plan.unshared and not plan.unshared.startswith("sampled"):
        return False
    traits = endpoint.traits(fingerprint.parse(plan.body) | {"model": plan.lane.model})
    return set(sharing.read_only_tools).issuperset([*traits.tools, *traits.unknown_fields])


def stays_true(endpoint: Generation, body: bytes) -> bool:
    """Whether an answer is whole, and shows nothing that the provider looked up or did."""
    reading = Reading()
    with suppress(*NOT_JSON):
        data = obj(read_json(body))
        endpoint.read(reading, data, streamed=False)
        return reading.complete and not reading.live and not endpoint.ran_a_tool(data)
    return False
