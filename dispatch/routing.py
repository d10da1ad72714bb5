"""Where a call may go, and what follows an attempt that gave no answer."""

from __future__ import annotations

from ..schemas.planning.plan import Plan
from ..schemas.planning.planner import matches
from ..schemas.settings.models import Settings
from .call import Call, Result, Step

# A model that breaks a contract twice will likely go on doing so, and each try is paid for.
_MAX_VIOLATIONS = 2
# How attempts end while a refused batch's bad input is sought.
SEARCHING = ("split", "probe")


def chain(settings: Settings, plan: Plan) -> list[Step]:
    """The request's own route, then the fallbacks that may stand in for it."""
    lane = plan.lane
    steps = [Step(lane.route, lane.model)]
    fallbacks = settings.routes[lane.route].fallback
    # State, such as a file or a conversation, exists on one route only.
    if not fallbacks or plan.changes_state or plan.stateful:
        return steps
    tenant = settings.all_tenants[lane.tenant]
    for fallback in fallbacks:
        model = settings.aliases.get(fallback.model or "", fallback.model) or lane.model
        # Another model's vectors are in another space.
        allowed = model == lane.model or (not plan.batch_key and matches(model, tenant.models))
        if not fallback.model:
            # A server with one model loaded answers to any name, so `*` vouches for no vector.
            served = settings.routes[fallback.route].models
            allowed = matches(model, [each for each in served if each != "*" or not plan.batch_key])
        if allowed and tenant.may_use(fallback.route):
            steps.append(Step(fallback.route, model))
    return steps


def open_steps(settings: Settings, call: Call) -> list[Step]:
    """The steps that still have attempts left for this call, the most promising first."""
    steps = chain(settings, call.plan)
    if not call.attempts:
        return steps
    ranked: list[tuple[int, int, Step]] = []
    for position, step in enumerate(steps):
        route = settings.routes[step.route]
        results = results_on(call, step)
        counted = len(results) - results.count("unsent")  # Calls that never left are free.
        violations = _MAX_VIOLATIONS if route.on_violation == "retry" else 1
        spent = counted >= route.max_attempts or results.count("violated") >= violations
        if not spent and "exhausted" not in results and "rejected" not in results:
            ranked.append((results.count("failed") + results.count("unsent"), position, step))
    return [step for *_, step in sorted(ranked)]


def results_on(call: Call, step: Step) -> list[str]:
    made = (each for each in call.attempts if (each.route, each.model) == step)
    return [each.result for each in made if each.result not in SEARCHING]


def may_try_again(settings: Settings, call: Call, step: Step, result: Result) -> bool:
    if result.kind == "answered" or call.streamed or result.may_have_acted:
        return False
    # Another route has another key, but would refuse a bad request just the same.
    error = result.answer.error
    if result.kind == "rejected" and not (error and error.code == "provider_auth"):
        return False
    if call.plan.changes_state and result.kind not in ("unsent", "throttled"):
        return False
    if result.kind == "violated" and settings.routes[step.route].on_violation == "dead_letter":
        return False
    return bool(open_steps(settings, call))
