"""Takes calls from their owner, and starts attempts as the quotas allow.

`discounts/` may hold a call for a better price. `placement.py` chooses the queue that it waits in,
`selection.py` the calls that go next, `attempts.py` makes one attempt, and `retries.py` decides
what follows it. `verdicts.py` tells one request's refusal from everyone's.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any, Generic, cast

import msgspec

from ..schemas.errors import fault
from ..schemas.settings.models import Settings
from ..schemas.stored.answer import Answer, failed
from ..schemas.stored.control import Catalogue, Cluster, Lessons, Report, Tactic
from . import routing
from .attempts import CallOutcome, RunningAttempt
from .call import C, Call, Owner, Result, credit
from .contracts.checkers import Checkers
from .discounts.desk import Desk
from .discounts.surroundings import Surroundings, never_durable
from .limits.queue import withdraw
from .limits.quotas import QuotaQueue, Quotas
from .money.spending import Bill
from .placement import Placement, drop, finish
from .provider.client import Provider
from .provider.http import Http
from .provider.memory import POLL_S, AnswerMemory
from .provider.owners import IdOwners
from .providers import Providers, with_retired
from .retries import Retries
from .selection import Selection
from .verdicts import Probe, Verdicts

_STARTS_PER_TURN = 200
_VECTORS_PER_TURN = 128
# Past this part of `max_calls`, the rest is kept for quotas that are running few.
_CROWDED = 0.9
_SHUNNED_S = 30


class Dispatcher(Generic[C]):
    """Makes one worker's provider calls. Create it, and call it, on one event loop."""

    def __init__(
        self,
        *,
        settings: Settings,
        owner: Owner[C],
        cluster: Cluster,
        worker: str,
        publish: Callable[[Catalogue | Lessons | Tactic], None],
        on_news: Callable[[], None],
        http: Http | None = None,
        clock: Callable[[], float] = time.time,
        memory: AnswerMemory | None = None,
        id_owners: IdOwners | None = None,
        checkpoint: Callable[[], Awaitable[bool]] = never_durable,
    ) -> None:
        """`on_news` is called when other workers should hear from us before the next heartbeat."""
        self.http = http or Http()
        self.clock = clock
        self.quotas = Quotas[C](
            settings=settings, cluster=cluster, worker=worker, on_unwanted=partial(drop, owner)
        )
        self._settings = settings
        self._owner = owner
        self._publish, self._on_news = publish, on_news
        self._selection = Selection(settings=settings, quotas=self.quotas)
        self._max_calls = settings.worker.max_calls
        self._loop = asyncio.get_running_loop()
        self._memory = memory or AnswerMemory((settings.worker.memory_mb << 20) // 4)
        self._checkers = Checkers()
        self.providers = Providers(http=self.http, worker=worker, publish=publish)
        self.providers.use(self.providers.make(settings, id_owners))
        self._providers, self._watches = self.providers.by_route, self.providers.watches
        self._placement = Placement(
            settings=settings,
            owner=owner,
            quotas=self.quotas,
            watches=self._watches,
            clock=clock,
            on_queued=self._wake,
        )
        self._retries = Retries(settings=settings, owner=owner, placement=self._placement)
        around = Surroundings(
            worker=worker,
            cluster=cluster,
            owner=owner,
            quotas=self.quotas,
            placement=self._placement,
            providers=self._providers,
            memory=self._memory,
            checkers=self._checkers,
            clock=clock,
            checkpoint=checkpoint,
        )
        self.desk = Desk(around, publish=publish, on_news=on_news)
        self._verdicts = Verdicts[C](clock=clock, wake=self._wake)
        self._attempt_ids = (f"{worker}-a{number}" for number in count(1))
        self._attempts: dict[asyncio.Task[Result], RunningAttempt[C]] = {}
        self._calling = 0  # Attempts that the provider is not done with.
        self._held = False
        self._stuck: dict[QuotaQueue[C], None] = {}  # In turn, they wait for any call to end.

    @property
    def running(self) -> int:
        """How many attempts have begun whose answers have not all been handed on."""
        return len(self._attempts)

    async def start(self) -> None:
        """Give the providers a moment to list their models and state their balances."""
        first_looks = self.providers.watch()
        if first_looks:
            await asyncio.wait(first_looks, timeout=2)

    async def close(self) -> None:
        """Cancel the running attempts. Calls that are queued stay unanswered."""
        self._held = True
        self._verdicts.close()
        tasks: list[asyncio.Task[Any]] = [*self._attempts, *self.desk.close()]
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

    def reconfigure(self, settings: Settings, providers: dict[str, Provider]) -> None:
        """Use these from the next attempt on. `providers` come from `Providers.make`.

        The owner must first withdraw the calls whose plans do not hold under these settings.
        """
        former = self._settings
        self._settings = settings = with_retired(settings, former)
        self.providers.use(providers)
        self._placement.settings = self._retries.settings = settings
        self._selection = Selection(settings=settings, quotas=self.quotas)
        queues = list(self.quotas)
        self.quotas.reconfigure(settings, self.clock())
        if (settings.routes, settings.tenants) != (former.routes, former.all_tenants):
            # A call may be waiting for a fallback that it no longer has.
            for call in [call for each in queues for call in each.queue]:
                if call.scheduling.place:
                    self._placement.enqueue(call)
        self._wake_all()
        self._on_news()

    def describe(self, report: Report) -> None:
        """Add our use of quotas and money to a report, which must then be published."""
        accounts = self.quotas.accounts
        for lessons in self.quotas.describe(report, starting=not self._held):
            self._publish(lessons)
        self.desk.holding.describe(report)
        report.held = dict(accounts.held)
        accounts.urgent = False

    def hear(self, report: Report, *, echo: bool) -> None:
        """Take in a worker's report from `control`. `echo`: it is our own latest."""
        self.quotas.hear(report, echo=echo, now=self.clock())
        self.desk.holding.hear(report)
        self._wake_all()

    # Taking calls

    def submit(self, call: C, first: bool = False) -> None:
        """Queue a call, or look at it again because its priority or deadline has changed.

        The owner may hear of it before this returns.
        """
        scheduling = call.scheduling
        if call.active and not scheduling.place:
            return self.desk.look_again(call)
        call.active = True
        scheduling.ready_at = scheduling.ready_at or self.clock()
        lane = call.plan.lane
        watch = self._watches[lane.route]
        if scheduling.place:
            self._placement.enqueue(call, first=first)
            self.desk.look_again(call)
        elif not call.wanted or not watch.lacks(call.plan):
            self.desk.enter(call, first=first)
        elif watch.stale:
            watch.refresh().add_done_callback(lambda _: self._resubmit(call))
        else:
            why = (
                f"The route {lane.route} does not list the model {lane.model!r}, and has just "
                "refused a call for it. To send every call, set check_models = false"
            )
            finish(self._owner, call, failed(fault("model_not_found", why)))

    def abort(self, call: C) -> None:
        """Stop a call that is no longer wanted. Others in its batch go on."""
        call.wanted = False
        if withdraw(call) or self.desk.withdraw(call):
            call.deactivate()
        elif call.running and not call.plan.batch_key:
            call.running.cancel()

    def _resubmit(self, call: C) -> None:
        call.active = False
        self.submit(call)

    # Starting attempts

    def _wake(self, quota_queue: QuotaQueue[C]) -> None:
        # Not at once: calls from the same fetch should go out in the same batch.
        if not quota_queue.woken:
            quota_queue.woken = True
            self._loop.call_soon(self._serve, quota_queue)

    def _wake_all(self) -> None:
        for quota_queue in self.quotas:
            self._wake(quota_queue)

    def _serve(self, quota_queue: QuotaQueue[C]) -> None:
        """Do all that can be done now for the calls that wait for one quota."""
        quota_queue.woken = False
        if quota_queue.timer:
            quota_queue.timer.cancel()
            quota_queue.timer = None
        quota, queue, now = quota_queue.quota, quota_queue.queue, self.clock()
        if queue.size:
            until = quota.blocked_until(now)
            newly_blocked = until > max(now, quota_queue.delay_reported_until)
            if newly_blocked or self._placement.is_spent(quota_queue, now):
                quota_queue.delay_reported_until = until
                self._placement.reconsider(quota_queue, now)
        ready_at = self._start_all_allowed(quota_queue, now)
        ready_at = min(ready_at, self.quotas.next_tenant_ready_at(quota_queue, now))
        if ready_at != math.inf:
            wait_s = ready_at - now + 0.001
            quota_queue.timer = self._loop.call_later(wait_s, self._serve, quota_queue)
        has_news = not self._held and self.quotas.has_news(quota_queue, now)
        if has_news or self.quotas.accounts.urgent:
            self._on_news()

    def _start_all_allowed(self, quota_queue: QuotaQueue[C], now: float) -> float:
        """Returns when more may start, if only time must pass until then."""
        quota = quota_queue.quota
        for _ in range(_STARTS_PER_TURN):
            probe = self._verdicts.probes.get(quota_queue) if quota_queue.probe_is_due else None
            may_borrow = self._placement.may_borrow(quota_queue, now) and any(
                mate.queue.movable for mate in self.quotas.mates(quota_queue)
            )
            if self._held or not (probe or quota_queue.queue.size or may_borrow):
                return math.inf
            # While Kafka is behind, more answers would only pile up in memory.
            ready_at = now + POLL_S if self._memory.unwritten.congested else quota.ready_at(now)
            if ready_at > now:
                return ready_at
            if probe:
                self._start_probe(quota_queue, probe, now)
                continue
            if self._verdicts.holds_up(quota_queue):
                return math.inf
            crowded = self._calling >= self._max_calls * _CROWDED
            has_place = not crowded or quota.running < self._max_calls - self._calling
            calls = has_place and self._selection.take(quota_queue, may_borrow=may_borrow, now=now)
            if not calls:
                self._stuck[quota_queue] = None
                return quota_queue.gathers_until if quota_queue.gathers_until > now else math.inf
            self._start(quota_queue, calls, now)
            if quota.down:  # That was a probe. The rest need not wait for its result.
                self._placement.reconsider(quota_queue, now)
        self._wake(quota_queue)
        return math.inf

    def _start(self, quota_queue: QuotaQueue[C], calls: list[C], now: float) -> None:
        """Begin one attempt for these calls, unless it is known that they must be refused."""
        tenant = calls[0].plan.lane.tenant
        bill = self._selection.bill(quota_queue, tenant, now)
        refusal = _known_refusal(calls[0], bill)
        if refusal:
            refusal = self._verdicts.as_known(quota_queue, refusal)
            for call in calls:
                finish(self._owner, call, msgspec.structs.replace(refusal))
            return
        self._begin_attempt(quota_queue, calls, bill=bill, on_end=self._end, now=now)

    def _start_probe(self, quota_queue: QuotaQueue[C], probe: Probe, now: float) -> None:
        """It counts against the quota, and the tenant whose request was refused pays for it."""
        self._verdicts.start(quota_queue)
        tenant = probe.call.plan.lane.tenant
        bill = self._selection.bill(quota_queue, tenant, now)
        if bill and bill.refusal():
            self._verdicts.give_up(quota_queue)
            return
        # It neither streams nor changes state, so the owner is never shown it.
        calls = [cast(C, probe.call)]
        self._begin_attempt(quota_queue, calls, bill=bill, on_end=self._end_probe, now=now)

    def _begin_attempt(
        self,
        quota_queue: QuotaQueue[C],
        calls: list[C],
        *,
        bill: Bill | None,
        on_end: Callable[[asyncio.Task[Result]], None],
        now: float,
    ) -> None:
        attempt = RunningAttempt(
            id=next(self._attempt_ids),
            quota_queue=quota_queue,
            calls=calls,
            bill=bill,
            tenant_meter=self.quotas.tenants.meters.get(calls[0].plan.lane.tenant),
            now=now,
        )
        route = quota_queue.quota.step.route
        task = self._loop.create_task(
            attempt.make(
                self._providers[route],
                owner=self._owner,
                memory=self._memory,
                checkers=self._checkers,
                on_received=self._settle,
            )
        )
        self._calling += 1
        self._attempts[task] = attempt
        # A callback, unlike `finally`, also runs if the task is cancelled before its first step.
        task.add_done_callback(on_end)
        for call in calls:
            call.running, call.route = task, route

    # Ending attempts

    def _settle(self, attempt: RunningAttempt[C], result: Result | None) -> None:
        """An answer that waits for its check or for memory must not keep another call waiting."""
        if not attempt.settled:
            self._calling -= 1
            if result and (result.kind != "answered" or attempt.quota_queue.quota.doubts.refusals):
                self._learn_from(attempt, result)
            attempt.settle(result, self.clock())
            # If it does not wait, its end comes first, and may put its calls back at the front.
            self._loop.call_soon(self._wake_if_waiting, attempt)

    def _learn_from(self, attempt: RunningAttempt[C], result: Result) -> None:
        self._verdicts.weigh(attempt.quota_queue, attempt.calls, result)
        used, call = attempt.quota_queue, attempt.calls[0]
        step = used.quota.step
        if result.status == 404:
            self._watches[step.route].note_not_found(call.plan, model=step.model, result=result)
        if used.mates and routing.blames_account(self._settings, call, step, result):
            used.shunned_until = self.clock() + _SHUNNED_S
            self._placement.reconsider(used, self.clock())

    def _wake_if_waiting(self, attempt: RunningAttempt[C]) -> None:
        task = attempt.calls[0].running
        if task and not task.done():
            self._wake_with_stuck(attempt.quota_queue)

    def _wake_with_stuck(self, quota_queue: QuotaQueue[C]) -> None:
        # It goes last, or it would take back every place that its tenant's calls give up.
        stuck, self._stuck = self._stuck, {}
        for each in stuck:
            if each is not quota_queue:
                self._wake(each)
        self._wake(quota_queue)

    def _end(self, task: asyncio.Task[Result]) -> None:
        attempt = self._attempts[task]
        result = None if task.cancelled() else task.result()
        self._settle(attempt, result)
        attempt.end(result)
        self._hand_on(task, result, attempt.outcomes(result), left=len(attempt.calls))

    def _end_probe(self, task: asyncio.Task[Result]) -> None:
        self._settle(self._attempts[task], None if task.cancelled() else task.result())
        self._hand_on(task, result=None, outcomes=iter(()), left=0)

    def _hand_on(
        self,
        task: asyncio.Task[Result],
        result: Result | None,
        outcomes: Iterator[CallOutcome[C]],
        left: int,
    ) -> None:
        """A large batch's vectors take several turns of the loop, so that other work goes on."""
        attempt, now = self._attempts[task], self.clock()
        quota_queue = attempt.quota_queue
        this_turn = _VECTORS_PER_TURN if result and result.vectors else left
        for call, record, answer in islice(outcomes, this_turn):
            self._owner.on_attempt(call, record)
            if call.scheduling.deal and self.desk.takes_back(call, record, result):
                continue
            if result is None or answer is None:
                drop(self._owner, call)
            elif record.result in routing.SEARCHING:
                self._placement.enqueue(call, first=True)
            else:
                if result.in_doubt and self._waits_for_probe(
                    call, used=quota_queue, result=result, answer=answer
                ):
                    continue
                self._retries.decide(call, used=quota_queue, result=result, answer=answer, now=now)
        if left > this_turn:
            self._loop.call_soon(self._hand_on, task, result, outcomes, left - this_turn)
            return
        del self._attempts[task]
        attempt.release()
        if quota_queue.quota.down:
            self._placement.report_outage(quota_queue, now)
        self._wake_with_stuck(quota_queue)

    def _waits_for_probe(
        self, call: C, *, used: QuotaQueue[C], result: Result, answer: Answer
    ) -> bool:
        """A 402 or 403 that would be final waits for the probe, which may show what it means."""
        probe = self._verdicts.probes.get(used)
        if not probe or result.kind != "rejected":
            return False
        if routing.may_try_again(self._settings, call, used.quota.step, result):
            return False

        def go_on() -> None:
            known = credit(self._verdicts.as_known(used, answer), call.attempts[-1])
            self._retries.decide(call, used=used, result=result, answer=known, now=self.clock())

        probe.waiting.append(go_on)
        return True


def _known_refusal(call: Call, bill: Bill | None) -> Answer | None:
    """The answer for a call that cannot be paid for, or whose options are known to be at fault."""
    unpaid = bill.refusal() if bill else None
    if unpaid:
        return failed(unpaid)
    half = call.scheduling.half
    return half.suspects.verdict if half else None
