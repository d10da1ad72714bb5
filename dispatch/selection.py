"""Which of the waiting calls go in a quota's next attempt."""

from __future__ import annotations

import math
from typing import Generic

from ..schemas.settings.models import Settings
from .batching.sizes import BULK_INPUTS, BatchLimits, Room
from .call import C, Call
from .limits.quota import Quota
from .limits.quotas import QuotaQueue, Quotas
from .money.list_prices import provider_at
from .money.spending import Bill

# Past this many batches at once, rows of a file wait until there are enough to be worth a call.
_MAX_PART_BATCHES = 8
# However many small requests wait, one worker spreads them over no more calls than this.
_MAX_SPREAD = 256
# A request's inputs come by many partitions, so the first wait for a quiet moment. That is this
# long for each input, or this part of a call's time, and they wait for so many of them at most.
_QUIET_S, _QUIET_PART, _MAX_QUIETS = 0.00005, 0.05, 6
# With several workers it is other requests' parts that make up a call, and they are further apart.
_LEAST_QUIET_S, _LEAST_SHARED_QUIET_S = 0.003, 0.008
_GUESSED_INPUT_S, _LONGEST_GUESS_S = 0.01, 4
_LONGEST_SMALL_CALL_S = 0.5


class Selection(Generic[C]):
    def __init__(self, *, settings: Settings, quotas: Quotas[C]) -> None:
        self._quotas = quotas
        self._tenants = settings.all_tenants
        self._is_priced = bool(settings.prices) or any(
            provider_at(route.base_url) for route in settings.routes.values()
        )

    def bill(self, quota_queue: QuotaQueue[C], tenant: str, now: float) -> Bill | None:
        if not self._is_priced:
            return None
        return Bill(
            accounts=self._quotas.accounts,
            quota=quota_queue.quota,
            tenant=tenant,
            rules=self._tenants[tenant],
            now=now,
        )

    def take(self, taker: QuotaQueue[C], *, may_borrow: bool, now: float) -> list[C]:
        """The next call or batch: its own, or else one that waits elsewhere in its pool.

        Empty if all must wait, for their tenants' limits or for running calls to end.
        """
        route, tenants = taker.quota.step.route, self._quotas.tenants

        def must_wait(tenant: str) -> bool:
            if tenants.ready_at(tenant, now) > now or not self._tenants[tenant].may_use(route):
                return True
            bill = self.bill(taker, tenant, now)
            return bill is not None and bill.must_wait()

        def limits(first: C, waiting: int) -> BatchLimits | None:
            return self._batch_limits(taker, first, waiting, now)

        may_wait = self._is_priced or tenants.meters
        calls = taker.queue.take(limits, must_wait=must_wait if may_wait else None)
        for mate in self._quotas.mates(taker) if may_borrow else ():
            if not calls and mate.queue.movable:
                calls = mate.queue.take(limits, must_wait=must_wait, movable_only=True)
        return calls

    def _batch_limits(
        self, taker: QuotaQueue[C], first: C, waiting: int, now: float
    ) -> BatchLimits | None:
        """For a batch that begins with the `first` of so many inputs. None if it should wait."""
        quota, most = taker.quota, taker.quota.batch_limits
        is_part = not first.request_inputs and waiting < min(most.inputs, BULK_INPUTS)
        if is_part and taker.running_batches >= _MAX_PART_BATCHES and not first.attempts:
            return None
        in_parts = waiting < most.inputs and _waits_for_all_parts(first, quota)
        is_arriving = in_parts or waiting < min(most.inputs, first.request_inputs)
        if is_arriving and (until := _gathered_at(first, taker)) > now:
            if not now < taker.gathers_until < until:  # Another tenant's may be due sooner.
                taker.gathers_until = until
            return None
        slots, burst, calls_per_s = quota.room(now)
        tokens = most.tokens
        if meter := self._quotas.tenants.meters.get(first.plan.lane.tenant):
            slots, burst = min(slots, meter.slots), min(burst, meter.burst(now))
            calls_per_s = min(calls_per_s, meter.calls_per_s())
            if rate := meter.rates.get("tokens"):
                tokens = min(tokens, rate.per_minute / 50)
        # The other calls' places are soon free again, so they are counted too, until all are taken.
        spread = 1 if taker.running_batches >= _MAX_SPREAD else _MAX_SPREAD
        room = Room(slots=min(slots, spread), burst=burst, calls_per_s=calls_per_s)
        wanted = quota.spread.wanted(first.request_inputs, waiting, in_parts=in_parts)
        needed = quota.spread.needed(waiting, room)
        # Half of a refused batch is sent whole, so that its answer says something.
        inputs = math.inf if first.scheduling.half else max(wanted, needed)
        return BatchLimits(
            inputs=int(min(most.inputs, inputs)),
            tokens=tokens,
            bytes=most.bytes,
            bounds=quota.ceilings.bounds(bold=needed > wanted, now=now),
        )


def _call_s(first: Call, quota: Quota) -> float:
    """About how long this request would take as one call."""
    guess_s = first.request_inputs * _GUESSED_INPUT_S
    if not quota.usual_s:
        return min(guess_s, _LONGEST_GUESS_S)
    # The usual call may be a far larger one.
    return min(quota.usual_s, max(guess_s, _LONGEST_SMALL_CALL_S))


def _waits_for_all_parts(first: Call, quota: Quota) -> bool:
    """With several workers each has parts of requests, and no count shows that all are here.

    So it waits for quiet however many it has, if that is short beside a call.
    """
    is_cheap = _QUIET_PART * _call_s(first, quota) >= _LEAST_SHARED_QUIET_S
    return quota.meter.workers > 1 and first.request_inputs > 1 and is_cheap


def _gathered_at(first: C, taker: QuotaQueue[C]) -> float:
    """When part of a request stops waiting for more. Sent at once, parts multiply the calls."""
    since, quota = first.scheduling.ready_at, taker.quota
    quiet_s = max(
        _LEAST_QUIET_S if quota.meter.workers == 1 else _LEAST_SHARED_QUIET_S,
        _QUIET_S * first.request_inputs,
        _QUIET_PART * _call_s(first, quota),
    )
    return min(max(since, taker.queued_at) + quiet_s, since + _MAX_QUIETS * quiet_s)
