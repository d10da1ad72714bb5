"""Takes calls, starts them as their quotas allow, and decides once for all their waiters."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any, Generic

import msgspec

from ..schemas.errors import fault
from ..schemas.settings.models import Settings
from ..schemas.stored.answer import Answer, failed
from ..schemas.stored.audit import Attempt
from ..schemas.stored.control import Catalogue, Cluster, Report
from . import routing
from .attempts import Run
from .call import Owner, Result
from .contracts.checkers import Checkers
from .limits.queue import C, withdraw
from .limits.quotas import QuotaQueue, Quotas
from .money.spending import Bill
from .provider.client import Provider
from .provider.http import Http
from .provider.memory import POLL_S, AnswerMemory
from .provider.watch import Watch

# Past this many embedding calls at once, another starts only with enough inputs to be worth it.
_MAX_PART_BATCHES = 8
_WORTH_A_CALL = 256
_STARTS_PER_TURN = 200
_VECTORS_PER_TURN = 128
# Past this part of `max_calls`, the rest is kept for quotas that are running few.
_CROWDED = 0.9


class Dispatcher(Generic[C]):
    def __init__(
        self,
        settings: Settings,
        owner: Owner[C],
        cluster: Cluster,
        worker: str,
        publish: Callable[[Catalogue], None],
        on_news: Callable[[], None],
        http: Http | None = None,
        clock: Callable[[], float] = time.time,
        memory: AnswerMemory | None = None,
    ) -> None:
        self._settings, self._owner, self._on_news = settings, owner, on_news
        self._tenants, self._max_calls = settings.all_tenants, settings.worker.max_calls
        self._loop = asyncio.get_running_loop()
        self.http, self.clock = http or Http(), clock
        self._memory = memory or AnswerMemory((settings.worker.memory_mb << 20) // 4)
        self._checkers = Checkers()
        # So that a gateway can tell when its own worker is calling it.
        via = f"1.1 carpool-{worker}"
        self._providers = {
            n: Provider(name=n, route=route, http=self.http, via=via)
            for n, route in settings.routes.items()
        }
        self._watches = {name: Watch(each, publish) for name, each in self._providers.items()}
        self.quotas = Quotas(
            settings=settings, cluster=cluster, worker=worker, on_unwanted=self._drop
        )
        self._ids = (f"{worker}-a{number}" for number in count(1))
        self._runs: dict[asyncio.Task[Result], Run[C]] = {}
        self._calling = 0  # Runs that the provider is not done with.
        self._backing_off: dict[tuple[str, int], list[C]] = {}
        self._held = False
        self._stuck: set[QuotaQueue[C]] = set()  # They wait for the end of a call on any quota.

    @property
    def running(self) -> int:
        return len(self._runs)

    async def start(self) -> None:
        """Give the providers a moment to list their models and state their balances."""
        if firsts := [task for watch in self._watches.values() for task in watch.start()]:
            await asyncio.wait(firsts, timeout=2)

    async def close(self) -> None:
        self._held = True
        tasks: list[asyncio.Task[Any]] = list(self._runs)
        tasks += (task for watch in self._watches.values() for task in watch.tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._checkers.close()
        await self.http.close()

    def hold(self, held: bool) -> None:
        """While held, no attempt starts."""
        self._held = held
        self._wake_all()

    def describe(self, report: Report) -> None:
        accounts = self.quotas.accounts
        report.quotas = self.quotas.reports(not self._held, report.at)
        report.held, accounts.urgent = dict(accounts.held), False

    def hear(self, report: Report, echo: bool) -> None:
        """`echo`: this is our own latest report."""
        self.quotas.hear(report, echo, self.clock())
        self._wake_all()

    # Queueing

    def submit(self, call: C, first: bool = False) -> None:
        """Queue a call, or look at it again because its priority or deadline has changed."""
        if call.active and not call.place:
            return
        call.active = True
        call.ready_at = call.ready_at or self.clock()
        lane = call.plan.lane
        watch = self._watches[lane.route]
        if call.place or not call.wanted or not watch.lacks(lane.model):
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
        elif call.running and not call.plan.batch_key:
            call.running.cancel()

    def _resubmit(self, call: C) -> None:
        call.active = False
        self.submit(call)

    def _enqueue(self, call: C, first: bool = False, last: Answer | None = None) -> None:
        """Queue a call on its best route. `last` is the answer if no route is left."""
        if not call.wanted:
            withdraw(call)
            return self._drop(call)
        now = self.clock()
        if (gate := self._best_gate(call, now)) is None:
            withdraw(call)
            why = f"The quota or balance of the route {call.plan.lane.route} is spent"
            return self._finish(call, last or failed(fault("quota_exhausted", why)))
        gate.queue.add(call, first)
        self._wake(gate)
        if (until := gate.quota.blocked_until(now)) > max(now, call.soonest):
            why = f"The route {gate.quota.step.route} is at its limit until after the deadline"
            self._owner.on_delay(call, until, fault("rate_limited", why, until - now))

    def _open_gates(self, call: C, now: float) -> list[QuotaQueue[C]]:
        steps = routing.open_steps(self._settings, call)
        return [gate for step in steps if not self._spent(gate := self.quotas.gate(step, now), now)]

    def _best_gate(self, call: C, now: float) -> QuotaQueue[C] | None:
        gates = self._open_gates(call, now)
        if len(gates) < 2:
            return gates[0] if gates else None
        usable = next((each for each in gates if each.quota.usable(call.soonest, now)), None)
        return usable or min(gates, key=lambda each: max(now, each.quota.blocked_until(now)))

    def _spent(self, gate: QuotaQueue[C], now: float) -> bool:
        quota = gate.quota
        if quota.exhausted and now < quota.paused_until:
            return True
        if self._watches[quota.step.route].spent:
            price = self.quotas.accounts.price(quota.step.model)
            return price is None or price.of(1, 1) > 0
        return False

    def _reconsider(self, gate: QuotaQueue[C], now: float) -> None:
        """The quota has closed for a while: move, fail or warn the calls that wait for it."""
        routes, quota = self._settings.routes, gate.quota
        spent, closed = self._spent(gate, now), not quota.usable(math.inf, now)
        until = quota.blocked_until(now)
        for call in gate.queue:
            if spent or call.soonest < until or (closed and routes[call.plan.lane.route].fallback):
                self._enqueue(call)

    # Starting

    def _wake(self, gate: QuotaQueue[C]) -> None:
        # Not at once: calls from the same fetch should go out in the same batch.
        if not gate.due:
            gate.due = True
            self._loop.call_soon(self._pump, gate)

    def _wake_all(self) -> None:
        for gate in self.quotas:
            self._wake(gate)

    def _pump(self, gate: QuotaQueue[C]) -> None:
        gate.due = False
        if gate.timer:
            gate.timer.cancel()
            gate.timer = None
        quota, queue, now = gate.quota, gate.queue, self.clock()
        if queue.size:
            until = quota.blocked_until(now)
            if until > max(now, gate.told_until) or self._spent(gate, now):
                gate.told_until = until
                self._reconsider(gate, now)
        for _ in range(_STARTS_PER_TURN):
            if self._held or not queue.size:
                break
            # While Kafka is behind, more answers would only pile up in memory.
            congested = self._memory.unwritten.congested
            if (ready_at := now + POLL_S if congested else quota.ready_at(now)) > now:
                if ready_at != math.inf:
                    gate.timer = self._loop.call_later(ready_at - now + 0.001, self._pump, gate)
                break
            if not self._start(gate, now):
                break
            if quota.down:  # That was a probe. The rest need not wait for its result.
                self._reconsider(gate, now)
        else:
            self._wake(gate)
        if self.quotas.accounts.urgent or (not self._held and quota.has_news(queue.size, now)):
            self._on_news()

    def _start(self, gate: QuotaQueue[C], now: float) -> bool:
        """Start the next call or batch. False if it must wait for a running one to end."""
        quota, queue, running = gate.quota, gate.queue, self._calling
        if gate.batches >= _MAX_PART_BATCHES and queue.size < min(
            quota.batch_limits.inputs, _WORTH_A_CALL
        ):
            return False
        if running >= self._max_calls * _CROWDED and quota.running >= self._max_calls - running:
            self._stuck.add(gate)
            return False
        if self._settings.prices:
            calls = queue.take(
                quota.batch_limits, lambda name: self._bill(gate, name, now).must_wait()
            )
        else:
            calls = queue.take(quota.batch_limits)
        if not calls:
            if queue.size:
                self._stuck.add(gate)
            return False
        bill = self._bill(gate, calls[0].plan.lane.tenant, now) if self._settings.prices else None
        refusal, suspects = bill and bill.refusal(), calls[0].suspects
        if verdict := failed(refusal) if refusal else suspects and suspects.verdict:
            for call in calls:
                self._finish(call, msgspec.structs.replace(verdict))
            return True
        run, route = (
            Run(id=next(self._ids), gate=gate, calls=calls, bill=bill, now=now),
            quota.step.route,
        )
        attempt = run.make(
            self._providers[route],
            owner=self._owner,
            memory=self._memory,
            checkers=self._checkers,
            on_received=self._settle,
        )
        task = self._loop.create_task(attempt)
        self._calling += 1
        self._runs[task] = run
        # A callback, unlike `finally`, also runs if the task is cancelled before its first step.
        task.add_done_callback(self._end)
        for call in calls:
            call.running, call.route = task, route
        return True

    def _bill(self, gate: QuotaQueue[C], tenant: str, now: float) -> Bill:
        return Bill(
            accounts=self.quotas.accounts,
            quota=gate.quota,
            tenant=tenant,
            rules=self._tenants[tenant],
            now=now,
        )

    # Ending

    def _settle(self, run: Run[C], result: Result | None) -> None:
        """An answer that waits for its check or for memory must not keep another call waiting."""
        if not run.settled:
            self._calling -= 1
            run.settle(result, self.clock())
            # If it does not wait, its end comes first, and may put its calls back at the front.
            self._loop.call_soon(self._wake_if_waiting, run)

    def _wake_if_waiting(self, run: Run[C]) -> None:
        if (task := run.calls[0].running) and not task.done():
            self._wake_after(run.gate)

    def _wake_after(self, gate: QuotaQueue[C]) -> None:
        self._wake(gate)
        while self._stuck:
            self._wake(self._stuck.pop())

    def _end(self, task: asyncio.Task[Result]) -> None:
        run, result = self._runs[task], None if task.cancelled() else task.result()
        self._settle(run, result)
        run.end(result)
        self._hand_on(task, result, run.outcomes(result), left=len(run.calls))

    def _hand_on(
        self,
        task: asyncio.Task[Result],
        result: Result | None,
        outcomes: Iterator[tuple[C, Attempt, Answer | None]],
        left: int,
    ) -> None:
        """A large batch's vectors take several turns of the loop, so that other work goes on."""
        run, now = self._runs[task], self.clock()
        gate = run.gate
        turn = _VECTORS_PER_TURN if result and result.vectors else left
        for call, attempt, answer in islice(outcomes, turn):
            self._owner.on_attempt(call, attempt)
            if result is None or answer is None:
                self._drop(call)
            elif attempt.result in routing.SEARCHING:
                self._enqueue(call, first=True)
            else:
                answer.route, answer.model = attempt.route, attempt.model
                answer.attempt = attempt.id
                self._decide(call, gate, result, answer, now)
        if left > turn:
            self._loop.call_soon(self._hand_on, task, result, outcomes, left - turn)
            return
        del self._runs[task]
        run.release()
        if gate.quota.down:
            self._report_outage(gate, now)
        self._wake_after(gate)

    def _decide(
        self, call: C, gate: QuotaQueue[C], result: Result, answer: Answer, now: float
    ) -> None:
        step = gate.quota.step
        if result.checked:
            call.validation = "failed" if result.kind == "violated" else "passed"
        answer.reusable &= step.model == call.plan.lane.model
        if not routing.may_try_again(self._settings, call, step, result):
            return self._finish(call, answer)
        then = self._best_gate(call, now)
        tried = len(routing.results_on(call, then.quota.step)) if then else 0
        if then and tried and result.kind in ("failed", "unsent") and not then.quota.down:
            wait_s = 0.25 * 2 ** min(tried - 1, 5) * random.uniform(0.75, 1)
            wait_s = max(wait_s, (then is gate and result.wait_s) or 0)
            self._back_off(call, tried, wait_s)
            if call.soonest < now + wait_s:
                why = f"The route {step.route} failed, and is not tried again before the deadline"
                self._owner.on_delay(call, now + wait_s, fault("provider_unavailable", why, wait_s))
        else:
            # Probing is passed round, so that one flight does not use up its attempts on it.
            self._enqueue(call, not then or (tried < 2 and not then.quota.down), answer)

    def _back_off(self, call: C, tried: int, wait_s: float) -> None:
        """A batch waits on one timer, so that it goes out again as a batch."""
        if (name := (call.attempts[-1].id, tried)) not in self._backing_off:
            self._loop.call_later(wait_s, self._come_back, name)
        self._backing_off.setdefault(name, []).append(call)

    def _come_back(self, name: tuple[str, int]) -> None:
        for call in reversed(self._backing_off.pop(name)):
            self._enqueue(call, True)

    def _report_outage(self, gate: QuotaQueue[C], now: float) -> None:
        # Once per probe: a failing burst would otherwise walk the queue once per call.
        if gate.quota.running and now - gate.swept_at < 1:
            return
        gate.swept_at, quota = now, gate.quota
        if quota.breaker.open_for_s(now) >= quota.route.outage_wait_s:
            # Calls move between routes that are down, to whichever is probed next.
            for call in [call for each in self.quotas if each.quota.down for call in each.queue]:
                gates = self._open_gates(call, now)
                if gate in gates and all(each.quota.down for each in gates):
                    why = f"The route {call.plan.lane.route} is down or cannot be reached"
                    self._owner.on_outage(call, fault("provider_unavailable", why, 5))
        self._reconsider(gate, now)

    def _finish(self, call: C, answer: Answer) -> None:
        call.active = False
        answer.usd = call.usd
        answer.model = answer.model or call.plan.lane.model
        self._owner.on_answer(call, answer)

    def _drop(self, call: C) -> None:
        call.active = False
        self._owner.on_dropped(call)
