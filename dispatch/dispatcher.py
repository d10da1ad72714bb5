"""Takes calls, starts them as their quotas allow, and decides once for all their waiters."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Callable, Coroutine
from itertools import count
from typing import Any, Generic

import msgspec
import structlog

from ..schemas.answer import Answer, failed
from ..schemas.audit import Attempt
from ..schemas.control import Catalogue, Cluster
from ..schemas.errors import fault
from ..schemas.settings import Settings
from . import batches, routing
from .call import Call, Owner, Result, Step, Suspects
from .http import Http
from .provider import Provider
from .queue import C, withdraw
from .quotas import Gate, Quotas
from .spending import Bill
from .watch import Watch

log = structlog.get_logger()

# Past this many embedding calls at once, another starts only with enough inputs to be worth it.
_MAX_PART_BATCHES = 8
_WORTH_A_CALL = 256
# So many refusals with no success suggest that the options are at fault, not an input.
_SUSPICIOUS_REFUSALS = 4
_STARTS_PER_TURN = 200


class Dispatcher(Generic[C]):
    def __init__(
        self,
        settings: Settings,
        owner: Owner[C],
        cluster: Cluster,
        worker: str,
        publish: Callable[[Catalogue], None],
        on_news: Callable[[], None],
    ) -> None:
        self._settings, self._owner, self._on_news = settings, owner, on_news
        self._loop = asyncio.get_running_loop()
        self.http = Http()
        # So that a gateway can tell when its own worker is calling it.
        via = f"1.1 carpool-{worker}"
        self._providers = {
            n: Provider(n, route, self.http, via) for n, route in settings.routes.items()
        }
        self._watches = {name: Watch(each, publish) for name, each in self._providers.items()}
        self.quotas = Quotas(settings, cluster, worker, self._drop)
        self._ids = (f"{worker}-a{number}" for number in count(1))
        self._tasks: set[asyncio.Task[None]] = set()
        self._timers: dict[Gate[C], asyncio.Handle] = {}
        self._due: set[Gate[C]] = set()
        self._held = False
        self.running = 0

    async def start(self) -> None:
        """Give the providers a moment to list their models."""
        for watch in self._watches.values():
            self._spawn(watch.run())
        if listings := [watch.refresh() for watch in self._watches.values()]:
            await asyncio.wait(listings, timeout=2)

    async def close(self) -> None:
        self._held = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.http.close()

    def hold(self, held: bool) -> None:
        """While held, no attempt starts."""
        self._held = held
        self.wake_all()

    def submit(self, call: C, first: bool = False) -> None:
        """Queue a call, or move it in its queue if its priority has changed."""
        if call.active and not withdraw(call):
            return
        call.active = True
        call.ready_at = call.ready_at or time.time()
        lane = call.plan.lane
        watch = self._watches[lane.route]
        if not watch.lacks(lane.model):
            self._enqueue(call, first)
        elif watch.stale:
            watch.refresh().add_done_callback(lambda _: self._resubmit(call))
        else:
            why = (
                f"The route {lane.route} does not list the model {lane.model!r}. If it serves it "
                "anyway, name it in the route's models, or set check_models = false"
            )
            self._finish(call, failed(fault("model_not_found", why)))

    def abort(self, call: C) -> None:
        """Stop a call that is no longer wanted. Others in its batch go on."""
        call.wanted = False
        if withdraw(call):
            call.active = False
        elif call.running and not call.plan.batch:
            call.running.cancel()

    def wake_all(self) -> None:
        for gate in self.quotas:
            self._wake(gate)

    def _resubmit(self, call: C) -> None:
        call.active = False
        self.submit(call)

    def _enqueue(self, call: C, first: bool = False, last: Answer | None = None) -> None:
        """Queue a call on its best route. `last` is the answer if no route is left."""
        if not call.wanted:
            return self._drop(call)
        now = time.time()
        gates = [self.quotas.gate(step, now) for step in routing.open_steps(self._settings, call)]
        gates = [gate for gate in gates if not self._spent(gate, now)]
        if not gates:
            why = f"The quota or balance of the route {call.plan.lane.route} is spent"
            return self._finish(call, last or failed(fault("quota_exhausted", why)))
        gate = gates[0]
        if len(gates) > 1:
            soonest = min(gates, key=lambda each: each.quota.blocked_until(now))
            gate = next((each for each in gates if each.quota.usable(now)), soonest)
        gate.queue.add(call, first)
        self._wake(gate)
        if (until := gate.quota.blocked_until(now)) > max(now, call.soonest):
            why = f"The route {gate.quota.step.route} is at its limit until after the deadline"
            self._owner.on_delay(call, until, fault("rate_limited", why, until - now))

    def _spent(self, gate: Gate[C], now: float) -> bool:
        quota = gate.quota
        if quota.exhausted and now < quota.paused_until:
            return True
        if self._watches[quota.step.route].spent:
            price = self.quotas.accounts.price(quota.step.model)
            return price is None or price.of(1, 1) > 0
        return False

    def _wake(self, gate: Gate[C]) -> None:
        # Not at once: calls from the same fetch should go out in the same batch.
        if gate not in self._due:
            self._due.add(gate)
            self._loop.call_soon(self._pump, gate)

    def _pump(self, gate: Gate[C]) -> None:
        self._due.discard(gate)
        if timer := self._timers.pop(gate, None):
            timer.cancel()
        quota, queue, now = gate.quota, gate.queue, time.time()
        until = quota.blocked_until(now)
        if queue.size and (until > max(now, gate.told_until) or self._spent(gate, now)):
            gate.told_until = until
            self._reconsider(gate, until)
        for _ in range(_STARTS_PER_TURN):
            if self._held or not queue.size or self.running >= self._settings.worker.max_calls:
                break
            if wait_s := quota.wait_s(now):
                if wait_s != math.inf:
                    self._timers[gate] = self._loop.call_later(wait_s + 0.001, self._pump, gate)
                break
            if not self._start(gate, now):
                break
        else:
            self._wake(gate)
        if quota.news or (bool(queue.size) != gate.said_waiting and quota.is_shared):
            self._on_news()

    def _reconsider(self, gate: Gate[C], until: float) -> None:
        """The quota has closed for a while: move, fail or warn the calls that wait for it."""
        now = time.time()
        leave = self._spent(gate, now) or not gate.quota.usable(now)
        routes = self._settings.routes
        for call in gate.queue:
            stuck = not routes[call.plan.lane.route].fallback and not self._spent(gate, now)
            if (leave and not stuck) or call.soonest < until:
                withdraw(call)
                self._enqueue(call)

    def _start(self, gate: Gate[C], now: float) -> bool:
        """Start the next call or batch. False if it must wait for a running one to end."""
        quota = gate.quota
        crowded = gate.batches >= _MAX_PART_BATCHES
        if crowded and gate.queue.size < min(quota.room.inputs, _WORTH_A_CALL):
            return False
        if not (calls := gate.queue.take(quota.room)):
            return False
        if (suspects := calls[0].suspects) and suspects.verdict:
            for call in calls:
                self._finish(call, msgspec.structs.replace(suspects.verdict.answer))
            return True
        bill = None
        tokens = sum(call.plan.tokens for call in calls)
        if self._settings.prices:
            bill = Bill(self._settings, self.quotas.accounts, quota, calls[0].plan, now)
            if refusal := bill.refusal():
                for call in calls:
                    self._finish(call, failed(refusal))
                return True
            if bill.must_wait():
                for call in calls:
                    self._loop.call_later(0.1, self._enqueue, call, True)
                return True
            bill.hold(tokens)
        attempt = Attempt(next(self._ids), *quota.step, now, 0, inputs=len(calls))
        quota.start(attempt.id, tokens, now)
        gate.batches += bool(calls[0].plan.batch)
        self.running += 1
        result: list[Result] = []
        task = self._spawn(self._attempt(calls, attempt, result))
        # A callback, unlike `finally`, also runs if the task is cancelled before its first step.
        task.add_done_callback(lambda _: self._end(gate, calls, attempt, bill, tokens, *result))
        for call in calls:
            call.running, call.route = task, attempt.route
        return True

    async def _attempt(self, calls: list[C], attempt: Attempt, out: list[Result]) -> None:
        call, provider = calls[0], self._providers[attempt.route]

        def emit(data: bytes) -> None:
            call.streamed = True
            self._owner.on_part(call, attempt.id, data)

        try:
            if call.plan.batch:
                out.append(await self._embed(provider, calls))
            elif not call.plan.acts or await self._owner.before_acting(call):
                out.append(await provider.generate(call.plan, attempt.model, call.trace, emit))
            else:
                why = "The worker lost its partition before the call"
                out.append(Result("unsent", failed(fault("unavailable", why))))
        except Exception:
            # One strange request must not hang its waiters, nor stop the worker over and over.
            log.exception("an attempt failed inside Carpool", flight=call.id)
            out.append(Result("rejected", failed(fault("internal", "The call failed in Carpool"))))

    async def _embed(self, provider: Provider, calls: list[C]) -> Result:
        suspects = calls[0].suspects
        result = await provider.embed([call.plan for call in calls], calls[0].trace)
        if suspects and result.kind == "rejected":
            suspects.refusals += 1
            if suspects.refusals == _SUSPICIOUS_REFUSALS and not suspects.cleared:
                test = await provider.embed([batches.harmless(calls[0].plan)], "")
                suspects.verdict = result if test.kind == "rejected" else None
        elif suspects and result.kind == "answered":
            suspects.cleared = True
        return result

    def _end(
        self,
        gate: Gate[C],
        calls: list[C],
        attempt: Attempt,
        bill: Bill | None,
        tokens: int,
        result: Result | None = None,
    ) -> None:
        quota, now = gate.quota, time.time()
        self.running -= 1
        gate.batches -= bool(calls[0].plan.batch)
        quota.end(attempt.id, attempt.at, tokens, result, now)
        usd = bill.settle(_usage(result, tokens)) if bill else 0
        split = result is not None and self._split(gate, calls, result)
        attempt.took_s = now - attempt.at
        attempt.status = result.status if result else 0
        attempt.result = "split" if split else result.kind if result else "cancelled"
        for index, call in enumerate(calls):
            call.running = None
            own = msgspec.structs.replace(
                attempt, waited_s=attempt.at - call.ready_at, first=not index
            )
            _record(call, own)
            call.ready_at = now
            self._owner.on_attempt(call, own)
            if result is None:
                self._drop(call)
                continue
            answer = (
                result.vectors[index] if result.vectors else msgspec.structs.replace(result.answer)
            )
            call.usd += (
                usd * answer.tokens_in / result.answer.tokens_in
                if result.vectors
                else usd / len(calls)
            )
            if split:
                self._enqueue(call, first=True)
            else:
                self._decide(call, gate, result, answer, attempt)
        if quota.down:
            self._report_outage(gate, now)
        if self.running + 1 >= self._settings.worker.max_calls:
            self.wake_all()
        self._wake(gate)

    def _split(self, gate: Gate[C], calls: list[C], result: Result) -> bool:
        """Halve a refused batch, so that a bad input ends up failing alone."""
        suspects = calls[0].suspects or Suspects()
        if len(calls) == 1 or suspects.verdict or not batches.may_blame_an_input(result):
            return False
        half = (len(calls) + 1) // 2
        if batches.blames_the_size(result):
            gate.quota.room.inputs = min(gate.quota.room.inputs, half)
            return True
        groups = object(), object()
        for index, call in enumerate(calls):
            call.group, call.suspects = groups[index >= half], suspects
        return True

    def _decide(
        self, call: C, gate: Gate[C], result: Result, answer: Answer, attempt: Attempt
    ) -> None:
        step = Step(attempt.route, attempt.model)
        if result.checked:
            call.validation = "failed" if result.kind == "violated" else "passed"
        answer.route, answer.model, answer.attempt = step.route, step.model, attempt.id
        answer.reusable &= step.model == call.plan.lane.model
        if not routing.may_try_again(self._settings, call, step, result):
            return self._finish(call, answer)
        same_route = routing.open_steps(self._settings, call)[0] == step
        if result.kind in ("failed", "unsent") and same_route and not gate.quota.down:
            backoff_s = 0.25 * 2 ** min(len(call.attempts) - 1, 5) * random.uniform(0.75, 1)
            self._loop.call_later(max(backoff_s, result.wait_s or 0), self._enqueue, call, True)
        else:
            # While a route is down, probing is passed round, so no flight uses up its attempts.
            self._enqueue(call, first=not gate.quota.down, last=answer)

    def _report_outage(self, gate: Gate[C], now: float) -> None:
        # Once per probe: a failing burst would otherwise walk the queue once per call.
        if gate.quota.running and now - gate.swept_at < 1:
            return
        gate.swept_at = now
        self._reconsider(gate, 0)
        if gate.quota.down_for_s(now) >= gate.quota.route.outage_wait_s:
            name = gate.quota.step.route
            why = fault("provider_unavailable", f"The route {name} is down or cannot be reached", 5)
            for call in gate.queue:
                self._owner.on_outage(call, why)

    def _finish(self, call: C, answer: Answer) -> None:
        call.active = False
        answer.usd = call.usd
        answer.model = answer.model or call.plan.lane.model
        self._owner.on_answer(call, answer)

    def _drop(self, call: C) -> None:
        call.active = False
        self._owner.on_dropped(call)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _record(call: Call, attempt: Attempt) -> None:
    # An outage of hours is one line in the audit, not thousands.
    if len(call.attempts) > 20 and call.attempts[-1].result == attempt.result == "unsent":
        call.attempts.pop(
            next(n for n, each in enumerate(call.attempts) if each.result == "unsent")
        )
    call.attempts.append(attempt)


def _usage(result: Result | None, estimate: int) -> tuple[int, int] | None:
    """What the provider will bill. A call that is cut short or reports no usage is not free."""
    if result and (result.answer.tokens_in or result.answer.tokens_out):
        return result.answer.tokens_in, result.answer.tokens_out
    return (estimate, 0) if result is None or result.kind in ("answered", "violated") else None
