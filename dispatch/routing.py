"""Where a call may go, and what follows an attempt that gave no answer."""

from __future__ import annotations

from ..schemas.planning.plan import Plan
from ..schemas.planning.planner import matches
from ..schemas.settings.models import Settings
from ..schemas.settings.routes import Route
from .call import Call, Result, Step

# A model that breaks a contract twice will likely go on doing so, and each try is paid for.
_MAX_VIOLATIONS = 2
# How attempts end while a refused batch's bad input is sought.
SEARCHING = ("split", "probe")


def pool_mates(settings: Settings, step: Step) -> list[Step]:
    """The same model on the other routes of the step's pool."""
    pool = settings.routes[step.route].pool
    return [
        Step(route=name, model=step.model)
        for name, route in (settings.routes.items() if pool else ())
        if route.pool == pool and name != step.route and matches(step.model, route.models)
    ]


def may_use_pool(settings: Settings, plan: Plan) -> bool:
    """Whether any account of its route's pool is as good as another for this request."""
    if not settings.routes[plan.lane.route].pool or plan.changes_state or plan.stateful:
        return False
    # A request that names an id follows it to its account. What an account encrypts has no such id.
    return not (plan.makes_ids and b"encrypted_content" in plan.body)


def chain(settings: Settings, plan: Plan) -> list[Step]:
    """The request's own route, the rest of its pool, then the fallbacks that may stand in."""
    lane = plan.lane
    steps = [Step(route=lane.route, model=lane.model)]
    route = settings.routes[lane.route]
    fallbacks = route.fallback
    # State, such as a file or a conversation, exists on one route only.
    if not (fallbacks or route.pool) or plan.changes_state or plan.stateful:
        return steps
    tenant = settings.all_tenants[lane.tenant]
    if may_use_pool(settings, plan):
        steps += [mate for mate in pool_mates(settings, steps[0]) if tenant.may_use(mate.route)]
    for fallback in fallbacks:
        model = settings.aliases.get(fallback.model or "", fallback.model) or lane.model
        if fallback.model:
            # Another model's vectors are in another space.
            allowed = model == lane.model or (not plan.embeds and matches(model, tenant.models))
        else:
            # A server with one model loaded answers to any name, so `*` vouches for no vector.
            served = settings.routes[fallback.route].models
            allowed = matches(model, [each for each in served if each != "*" or not plan.embeds])
        step = Step(route=fallback.route, model=model)
        if allowed and tenant.may_use(step.route) and step not in steps:
            steps.append(step)
    return steps


def open_steps(settings: Settings, call: Call) -> list[Step]:
    """The steps that still have attempts left for this call, the most promising first."""
    steps = chain(settings, call.plan)
    if not call.attempts:
        return steps
    ranked: list[tuple[int, int, Step]] = []
    for position, step in enumerate(steps):
        results = results_on(call, step)
        route = settings.routes[step.route]
        if _has_attempts_left(route, results):
            failures = results.count("failed") + results.count("unsent")
            failures += results.count("throttled") // route.max_attempts
            ranked.append((failures, position, step))
    return [step for _, _, step in sorted(ranked)]


def _has_attempts_left(route: Route, results: list[str]) -> bool:
    if "exhausted" in results or "rejected" in results:
        return False
    # Calls that never left, or that were told to wait, are free.
    sent = len(results) - results.count("unsent") - results.count("throttled")
    max_violations = _MAX_VIOLATIONS if route.on_violation == "retry" else 1
    return sent < route.max_attempts and results.count("violated") < max_violations


def results_on(call: Call, step: Step) -> list[str]:
    """How each of the call's attempts on this step ended, but for searches and discounts."""
    made = (each for each in call.attempts if (each.route, each.model) == step)
    return [each.result for each in made if each.result not in (*SEARCHING, "declined")]


def blames_account(settings: Settings, call: Call, step: Step, result: Result) -> bool:
    """Whether the route refused its key, or is a pool's stand-in that lacks the model."""
    if result.answer.error and result.answer.error.code == "provider_auth":
        return True
    return result.status == 404 and step in pool_mates(settings, call.step)


def may_try_again(settings: Settings, call: Call, step: Step, result: Result) -> bool:
    """Whether another attempt, on any step, is both safe and of some use."""
    if result.kind == "answered" or call.streamed or result.may_have_acted:
        return False
    # Another route has another key and other money, but would refuse a bad request just the same.
    may_be_the_routes = result.in_doubt or blames_account(settings, call, step, result)
    if result.kind == "rejected" and not may_be_the_routes:
        return False
    if call.plan.changes_state and result.kind not in ("unsent", "throttled"):
        return False
    if result.kind == "violated" and settings.routes[step.route].on_violation == "dead_letter":
        return False
    return bool(open_steps(settings, call))
