"""Which of the waiting calls go in a quota's next attempt."""

from __future__ import annotations

import math
from typing import Generic

from ..schemas.settings.models import Settings
from .batching.batches import BatchLimits
from .batching.sizes import BULK_INPUTS, Room
from .call import C
from .limits.quotas import QuotaQueue, Quotas
from .money.spending import Bill

# Past this many batches at once, rows of a file wait until there are enough to be worth a call.
_MAX_PART_BATCHES = 8
# However many small requests wait, one worker spreads them over no more calls than this.
_MAX_SPREAD = 256
# A request's inputs come by many partitions. For each input, the first wait this long for the rest,
# or until there has been this much quiet.
_ARRIVAL_S, _QUIET_S = 0.0005, 0.00005
_LEAST_QUIET_S = 0.003
# With several workers, they also wait for this part of a call's usual time, within these bounds.
_GATHER_PART, _MIN_GATHER_S, _MAX_GATHER_S = 0.1, 0.01, 0.25


class Selection(Generic[C]):
    def __init__(self, *, settings: Settings, quotas: Quotas[C]) -> None:
        self._quotas = quotas
        self._tenants = settings.all_tenants
        self._is_priced = bool(settings.prices)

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
        is_arriving = waiting < min(most.inputs, first.request_inputs)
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
        wanted = quota.spread.wanted(first.request_inputs, waiting)
        needed = quota.spread.needed(waiting, room)
        # Half of a refused batch is sent whole, so that its answer says something.
        inputs = math.inf if first.scheduling.half else max(wanted, needed)
        return BatchLimits(
            inputs=int(min(most.inputs, inputs)),
            tokens=tokens,
            bytes=most.bytes,
            bounds=quota.ceilings.bounds(bold=needed > wanted, now=now),
        )


def _gathered_at(first: C, taker: QuotaQueue[C]) -> float:
    """When part of a request stops waiting for more. Sent at once, parts multiply the calls."""
    since, inputs, quota = first.scheduling.ready_at, first.request_inputs, taker.quota
    quiet_at = max(since, taker.queued_at) + max(_LEAST_QUIET_S, inputs * _QUIET_S)
    arrived_at = min(since + _LEAST_QUIET_S + inputs * _ARRIVAL_S, quiet_at)
    if quota.meter.workers == 1:
        return arrived_at
    # The rest is another worker's, so only other requests' parts can make up the call.
    gather_s = min(_MAX_GATHER_S, max(_MIN_GATHER_S, _GATHER_PART * quota.usual_s))
    return max(arrived_at, since + gather_s)
