"""Finding out whether a refusal is one request's or everyone's, with a harmless call."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic

import msgspec

from ..schemas.bodies import fingerprint
from ..schemas.errors import fault
from ..schemas.planning.plan import Plan
from ..schemas.stored.answer import Answer
from .batching.blame import harmless
from .call import C, Call, Result
from .limits.quotas import QuotaQueue
from .provider.failures import key_refused

# Refused requests wait for the probe: this long for its turn, and this long for its answer.
_PROBE_S = 5
_PROBE_TOKENS = 32
# After so many refusals in a row, other calls wait for the probe and keep their attempts.
_REFUSALS_TO_WAIT = 5


@dataclass(slots=True, eq=False)
class Probe:
    """A call of Carpool's own, which no owner hears of."""

    call: Call
    timer: asyncio.TimerHandle
    waiting: list[Callable[[], None]] = field(default_factory=list[Callable[[], None]])


class Verdicts(Generic[C]):
    """Keeps each quota's `Doubts` up to date, and has at most one probe for each."""

    def __init__(
        self, *, clock: Callable[[], float], wake: Callable[[QuotaQueue[C]], None]
    ) -> None:
        self.probes: dict[QuotaQueue[C], Probe] = {}
        self._clock, self._wake = clock, wake
        self._loop = asyncio.get_running_loop()

    def close(self) -> None:
        for probe in self.probes.values():
            probe.timer.cancel()
        self.probes.clear()

    def weigh(self, used: QuotaQueue[C], calls: list[C], result: Result) -> None:
        """Learn from an attempt. If its refusal is known to be everyone's, `result` is changed."""
        doubts, now = used.quota.doubts, self._clock()
        probe = self.probes.get(used)
        if result.kind == "answered":
            doubts.clear()
        elif probe and probe.call is calls[0]:
            if result.kind != "throttled":  # Otherwise the next refusal sends another.
                doubts.probed(_verdict_of(result), now)
        elif result.in_doubt:
            doubts.refused([call.plan.fingerprint for call in calls])
            if not probe and doubts.needs_probe(now):
                self._prepare_probe(used, calls[0].plan)
        if result.in_doubt and doubts.holds_for_all(result.answer.http_status, now):
            result.in_doubt = False
            if result.answer.http_status == 402:
                result.kind = "exhausted"
            result.answer = self.as_known(used, result.answer)
        if probe and (result.kind == "answered" or probe.call is calls[0]):
            self._end_probe(used)

    def as_known(self, used: QuotaQueue[C], answer: Answer) -> Answer:
        """A provider's refusal, with the code of the verdict on it if there is one."""
        status, route = answer.http_status, used.quota.step.route
        if not answer.error or answer.error.code != "provider_error":
            return answer
        if status == 500 or not used.quota.doubts.holds_for_all(status, self._clock()):
            return answer
        if status == 402:
            spent = fault("quota_exhausted", f"The balance of the route {route} is spent")
            return msgspec.structs.replace(answer, error=spent)
        return key_refused(route=route, status=status) if status == 403 else answer

    def holds_up(self, quota_queue: QuotaQueue[C]) -> bool:
        """Whether new attempts should wait for the probe that is under way."""
        return quota_queue in self.probes and quota_queue.quota.doubts.refusals >= _REFUSALS_TO_WAIT

    def start(self, quota_queue: QuotaQueue[C]) -> None:
        """The probe's turn has come."""
        probe = self.probes[quota_queue]
        quota_queue.probe_is_due = False
        probe.timer.cancel()
        probe.timer = self._loop.call_later(_PROBE_S, self.give_up, quota_queue)

    def give_up(self, quota_queue: QuotaQueue[C]) -> None:
        """The probe cannot be made, or takes too long."""
        quota_queue.quota.doubts.probed(None, self._clock())
        running = self.probes[quota_queue].call.running
        self._end_probe(quota_queue)
        if running:
            running.cancel()

    def _prepare_probe(self, used: QuotaQueue[C], like: Plan) -> None:
        plan = _harmless(like)
        if plan is None:
            used.quota.doubts.probed(None, self._clock())
            return
        used.probe_is_due = True
        self.probes[used] = Probe(
            call=Call(id="probe", plan=plan, priority=0),
            timer=self._loop.call_later(_PROBE_S, self._stop_waiting, used),
        )

    def _stop_waiting(self, quota_queue: QuotaQueue[C]) -> None:
        """A slow quota is no evidence, so the probe keeps its place while its callers are told."""
        probe = self.probes[quota_queue]
        probe.timer = self._loop.call_later(_PROBE_S, self._stop_waiting, quota_queue)
        while probe.waiting:
            self._loop.call_soon(probe.waiting.pop())

    def _end_probe(self, quota_queue: QuotaQueue[C]) -> None:
        probe = self.probes.pop(quota_queue)
        quota_queue.probe_is_due = False
        probe.timer.cancel()
        # Not at once: the quota has yet to hear how the attempt ended.
        for go_on in probe.waiting:
            self._loop.call_soon(go_on)
        self._wake(quota_queue)


def _verdict_of(result: Result) -> int | None:
    """The status that a failed probe confirms. None if it failed for a reason of its own."""
    if result.kind in ("failed", "unsent"):
        return 500
    if result.kind == "exhausted":
        return 402
    if result.answer.error and result.answer.error.code == "provider_auth":
        return 403
    return result.answer.http_status if result.in_doubt else None


def _harmless(like: Plan) -> Plan | None:
    """The smallest request to the same endpoint and model. None if there is no cheap one."""
    # A header that one caller forwards may be the very thing that is refused.
    options = like.resolved.options.model_copy(update={"headers": {}})
    like = msgspec.structs.replace(like, resolved=replace(like.resolved, options=options))
    if like.batch_key:
        return harmless(like)
    request = like.target.dialect.refusals.harmless_request(
        path=like.target.path, refused=fingerprint.parse(like.body)
    )
    if request is None:
        return None
    return msgspec.structs.replace(
        like,
        body=msgspec.json.encode(request.body),
        target=like.target._replace(path=request.path, stream=False),
        tokens=_PROBE_TOKENS,
        inputs=0,  # Vectors need not be unpacked.
        stream=False,
        has_contract=False,
        changes_state=False,
    )
