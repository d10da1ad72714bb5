"""Where a call may go, and what follows an attempt that gave no answer."""

from __future__ import annotations

from ..schemas.planning.plan import Plan
from ..schemas.planning.planner import matches
from ..schemas.settings.models import Route, Settings
from .call import Call, Result, Step

# A model that breaks a contract twice will likely go on doing so, and each try is paid for.
_MAX_VIOLATIONS = 2
# How attempts end while a refused batch's bad input is sought.
SEARCHING = ("split", "probe")


def chain(settings: Settings, plan: Plan) -> list[Step]:
    """The request's own route, then the fallbacks that may stand in for it."""
    lane = plan.lane
    steps = [Step(route=lane.route, model=lane.model)]
    fallbacks = settings.routes[lane.route].fallback
    # State, such as a file or a conversation, exists on one route only.
    if not fallbacks or plan.changes_state or plan.stateful:
        return steps
    tenant = settings.all_tenants[lane.tenant]
    for fallback in fallbacks:
        model = settings.aliases.get(fallback.model or "", fallback.model) or lane.model
        if fallback.model:
            # Another model's vectors are in another space.
            allowed = model == lane.model or (not plan.embeds and matches(model, tenant.models))
        else:
            # A server with one model loaded answers to any name, so `*` vouches for no vector.
            served = settings.routes[fallback.route].models
            allowed = matches(model, [each for each in served if each != "*" or not plan.embeds])
        if allowed and tenant.may_use(fallback.route):
            steps.append(Step(route=fallback.route, model=model))
    return steps


def open_steps(settings: Settings, call: Call) -> list[Step]:
    """The steps that still have attempts left for this call, the most promising first."""
    steps = chain(settings, call.plan)
    if not call.attempts:
        return steps
    ranked: list[tuple[int, int, Step]] = []
    for position, step in enumerate(steps):
        results = results_on(call, step)
        if _has_attempts_left(settings.routes[step.route], results):
            failures = results.count("failed") + results.count("unsent")
            ranked.append((failures, position, step))
    return [step for _, _, step in sorted(ranked)]


def _has_attempts_left(route: Route, results: list[str]) -> bool:
    if "exhausted" in results or "rejected" in results:
        return False
    sent = len(results) - results.count("unsent")  # Calls that never left are free.
    max_violations = _MAX_VIOLATIONS if route.on_violation == "retry" else 1
    return sent < route.max_attempts and results.count("violated") < max_violations


def results_on(call: Call, step: Step) -> list[str]:
    """How each of the call's attempts on this step ended, apart from those of a search."""
    made = (each for each in call.attempts if (each.route, each.model) == step)
    return [each.result for each in made if each.result not in SEARCHING]


def may_try_again(settings: Settings, call: Call, step: Step, result: Result) -> bool:
    """Whether another attempt, on any step, is both safe and of some use."""
    if result.kind == "answered" or call.streamed or result.may_have_acted:
        return False
    # Another route has another key and other money, but would refuse a bad request just the same.
    error = result.answer.error
    may_be_the_routes = result.in_doubt or (error and error.code == "provider_auth")
    if result.kind == "rejected" and not may_be_the_routes:
        return False
    if call.plan.changes_state and result.kind not in ("unsent", "throttled"):
        return False
    if result.kind == "violated" and settings.routes[step.route].on_violation == "dead_letter":
        return False
    return bool(open_steps(settings, call))
