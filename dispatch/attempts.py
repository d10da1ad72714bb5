"""One attempt for one call or a batch: making it, and accounting for it when it ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Generic

import structlog
from msgspec.structs import replace

from ..schemas.bodies import fingerprint
from ..schemas.bodies.transcript import Transcript
from ..schemas.dialects.generation import Generation
from ..schemas.errors import fault
from ..schemas.planning.inputs import BYTES_PER_TOKEN
from ..schemas.settings.prices import Usage
from ..schemas.settings.routes import Route
from ..schemas.stored.answer import Answer, failed
from ..schemas.stored.audit import Attempt
from . import acting
from .batching.blame import blamed_size, harmless, may_blame_an_input
from .batching.sizes import Size
from .call import C, Call, Half, Halved, Owner, Result, Suspects, credit
from .contracts.checkers import Checkers
from .contracts.violations import violation
from .discounts.terms import Terms
from .limits.meter import Meter
from .limits.quotas import QuotaQueue
from .limits.stated import Used
from .money.spending import ASSUMED_OUTPUT_TOKENS, Bill, itemise
from .provider.client import Provider
from .provider.memory import AnswerMemory
from .provider.reception import Reception

log = structlog.get_logger()

# So many refusals with no success suggest that the options are at fault, not an input.
_SUSPICIOUS_REFUSALS = 4
# An estimate includes the output cap, for which a caller may name any number.
_MAX_TOKENS = 1_000_000
# An outage of hours is a few lines in the audit, not thousands.
_MAX_RECORDED = 20
# How a proxy or a server says that it gave up waiting.
_TIMEOUT_STATUSES = (408, 504, 524)

# A call, its own copy of the attempt's record, and its answer unless the attempt was cancelled.
CallOutcome = tuple[C, Attempt, Answer | None]


class RunningAttempt(Generic[C]):
    """Its steps are `make`, `settle`, `end`, `outcomes` and `release`, each taken once.

    From its creation until `settle`, it counts against its quota and holds its bill.
    """

    def __init__(
        self,
        *,
        id: str,
        quota_queue: QuotaQueue[C],
        calls: list[C],
        bill: Bill | None,
        tenant_meter: Meter | None,
        now: float,
    ) -> None:
        self.quota_queue = quota_queue
        self.calls = calls
        self.settled = False
        self._bill, self._tenant_meter = bill, tenant_meter
        self._plans = [call.plan for call in calls]
        half = calls[0].scheduling.half
        self._suspects = suspects = half.suspects if half else None
        self._probing = False
        if suspects and len(suspects.refusals) >= _SUSPICIOUS_REFUSALS and not suspects.tested:
            # These inputs give up their turn to one that any model takes.
            self._plans = [harmless(self._plans[0])]
            self._probing = suspects.tested = True
        self._is_batch = bool(self._plans[0].batch_key)
        self._stream_events = 0
        self._usd = 0.0
        self._reception: Reception | None = None

        quota = quota_queue.quota
        self._terms = Terms.of(calls[0], quota)
        if deal := calls[0].scheduling.deal:
            deal.runs_flex = self._terms.flex
        route, model = quota.step
        self._record = Attempt(
            id=id, route=route, model=model, at=now, waited_s=0, inputs=len(self._plans)
        )
        self._estimated_tokens = min(sum([plan.tokens for plan in self._plans]), _MAX_TOKENS)
        self._charged_tokens = quota.expected_tokens(self._estimated_tokens)
        self._size = Size(inputs=len(self._plans), tokens=self._estimated_tokens)
        quota.start(self._record, estimate=self._estimated_tokens, tokens=self._charged_tokens)
        if tenant_meter:
            tenant_meter.start(self._charged_tokens, now)
        quota_queue.running_batches += self._is_batch
        if bill:
            tokens_in = self._prompt_tokens()
            tokens_out = max(self._estimated_tokens - tokens_in, ASSUMED_OUTPUT_TOKENS)
            bill.hold(Usage(tokens_in=tokens_in, tokens_out=0 if self._is_batch else tokens_out))

    async def make(
        self,
        provider: Provider,
        owner: Owner[C],
        memory: AnswerMemory,
        checkers: Checkers,
        on_received: Callable[[RunningAttempt[C], Result], None],
    ) -> Result:
        """`on_received` is called once the provider is done, since the rest may have to wait."""
        call, attempt = self.calls[0], self._record

        def emit(data: bytes, transcript: Transcript, request_id: str) -> None:
            if not self._stream_events and not self.settled:
                self.quota_queue.quota.parallelism.stream(attempt.id)
            self.quota_queue.health.has_streamed = True
            call.streamed, call.transcript = True, transcript
            call.provider_request_id = request_id
            self._stream_events += data.count(b"data:")
            owner.on_part(call, attempt.id, data)

        reception = self._reception = Reception(memory, emit)
        if deal := call.scheduling.deal:
            reception.on_work, reception.may_be_declined = deal.on_work, self._terms.flex
        try:
            if call.plan.batch_key:
                result = await provider.embed(self._plans, call.trace, reception)
            elif not call.plan.changes_state or await owner.before_acting(call):
                plan = self._terms.applied_to(call.plan)
                result = await provider.generate(plan, attempt.model, call.trace, reception)
            else:
                why = "The worker lost its partition before the call"
                return Result(kind="unsent", answer=failed(fault("unavailable", why)))
            if not (call.streamed or reception.tool_ran) and self._terms.are_declined(result):
                result.kind, result.in_doubt = "declined", False
            on_received(self, result)
            await check_contract(call, result, reception, checkers, route=provider.route)
            await _make_ready(result, reception)
        except Exception:
            # One strange request must not hang its waiters, nor stop the worker over and over.
            log.exception("an attempt failed inside Carpool", flight=call.id)
            why = "The call failed in Carpool"
            result = Result(kind="rejected", answer=failed(fault("internal", why)))
        if call.plan.changes_state or reception.tool_ran:
            # A failure may be passed on as an answer, and must not be tried again either.
            result.may_have_acted = reception.accepted and result.kind != "answered"
            acting.make_final(
                result,
                declared=call.plan.changes_state,
                accepted=reception.accepted,
                stream=call.plan.stream,
            )
        return result

    def settle(self, result: Result | None, now: float) -> None:
        """Give back its place in the quota, and pay. `result` is None if it was cancelled."""
        quota, attempt = self.quota_queue.quota, self._record
        self.settled = True
        self.quota_queue.running_batches -= self._is_batch
        usage = self._usage(result)
        used = usage.tokens_in + usage.tokens_out if usage else 0
        if self._tenant_meter:
            self._tenant_meter.end(used - self._charged_tokens, now)
        cap = self._estimated_tokens - self._prompt_tokens()
        with_cap = max(used, usage.tokens_in + cap) if usage else 0
        if result and self._is_batch:
            self._learn_size(result, now)
        if result and result.kind == "throttled":
            result.refused_alone = self._is_refused_alone()
        if result and result.kind == "answered" and self._terms.flex:
            # Flex is slow by design, which says nothing of how ordinary calls are served.
            quota_result = replace(result, kind="declined")
        else:
            quota_result = result
        tokens = Used(as_written=used, with_cap=with_cap)
        deadline = min(call.soonest for call in self.calls)
        quota.end(attempt, quota_result, tokens, now, deadline=deadline)
        if result:
            self.quota_queue.health.end(result, now)
        if self._bill:
            self._usd = self._bill.settle(usage)
        if self._is_batch and result and result.kind == "answered":
            requests = sum([call.part_of_a_call for call in self.calls])
            attempt.merged_calls = max(0, round(requests - 1, 6))
        if usage:
            itemise(attempt, usage, self._bill)
        attempt.took_s = now - attempt.at

    def _learn_size(self, result: Result, now: float) -> None:
        quota, size, started = self.quota_queue.quota, self._size, self._record.at
        timeout_s = min(quota.route.read_timeout_s, quota.route.total_timeout_s)
        timed_out = result.status in _TIMEOUT_STATUSES or now - started >= 0.98 * timeout_s
        if result.kind == "answered":
            quota.ceilings.answered(size, started=started, now=now)
            quota.spread.answered(size.inputs, now - started)
            if (half := self.calls[0].scheduling.half) and not self._probing:
                half.of.unanswered -= size.inputs
                if not half.of.unanswered:
                    quota.ceilings.cured(Size(inputs=half.of.inputs, tokens=half.of.tokens), now)
        elif result.kind == "throttled":
            result.too_large = quota.ceilings.throttled(size, started=started, now=now)
        elif result.kind == "failed" and timed_out:
            result.too_large = quota.ceilings.timed_out(size, started=started, now=now)

    def _is_refused_alone(self) -> bool:
        """Whether this is its third 429 here, though later calls than its second were answered."""
        quota = self.quota_queue.quota
        throttled = [
            each.at
            for each in self.calls[0].attempts
            if each.result == "throttled" and each.route == quota.step.route
        ]
        return len(self.calls) == 1 and len(throttled) >= 2 and quota.admitted_at > throttled[-1]

    def end(self, result: Result | None) -> None:
        """Record how the attempt ended, once it is settled."""
        record = self._record
        record.provider_request_id = self._reception.request_id if self._reception else ""
        if result is None:
            record.result = "cancelled"
            return
        record.status, record.resent = result.status, result.resent
        if result.may_have_acted and result.kind != "violated":
            # The journal and `dlq redrive` take a refusal as proof that nothing ran.
            record.result = "failed"
        else:
            record.result = self._seek_bad_input(result) or result.kind

    def release(self) -> None:
        """Give back its memory, once its answers have been handed on."""
        if reception := self._reception:
            reception.memory.release(reception)
        self._reception = self.calls[0].transcript = None

    def _prompt_tokens(self) -> int:
        """The estimate, without the cap on the answer."""
        plan = self._plans[0]
        size = len(plan.body) // BYTES_PER_TOKEN
        return self._estimated_tokens if plan.batch_key else min(self._estimated_tokens, size)

    def _usage(self, result: Result | None) -> Usage | None:
        """What the provider will bill. A call that is cut short or reports no usage is not free."""
        usage = (result and result.usage) or Usage()
        if self._terms.flex and not usage.tier:
            usage = usage._replace(tier="flex")
        if result and (result.answer.tokens_in or result.answer.tokens_out):
            answer = result.answer
            return usage._replace(tokens_in=answer.tokens_in, tokens_out=answer.tokens_out)
        if result is None or self._stream_events or result.model_answered:
            written = result.written // BYTES_PER_TOKEN if result else 0
            tokens_in, tokens_out = self._prompt_tokens(), written or self._stream_events
            is_guess = self._plans[0].target.endpoint.uses_tokens and bool(tokens_in or tokens_out)
            return usage._replace(tokens_in=tokens_in, tokens_out=tokens_out, estimated=is_guess)
        return None

    def _seek_bad_input(self, result: Result) -> str:
        """Halve a refused batch, so that a bad input ends up failing alone.

        Returns `split` or `probe` if its calls are to go out again at no cost to their attempts.
        """
        calls, suspects = self.calls, self._suspects
        if suspects and self._probing:
            suspects.verdict = suspects.refusals[-1] if result.kind == "rejected" else None
            return "probe"
        if suspects and result.kind == "answered":
            suspects.tested = True
        elif suspects and result.kind == "rejected" and not suspects.tested:
            suspects.refusals.append(result.answer)
        if len(calls) == 1 or (suspects and suspects.verdict):
            return ""
        if result.too_large and result.kind == "failed":
            return "split"
        quota = self.quota_queue.quota
        # Some servers crash on one input. One 500 may be chance, and many are an outage.
        crashed_again = result.status == 500 and any(
            earlier.status == 500 for earlier in calls[0].attempts
        )
        if not (may_blame_an_input(result) or (crashed_again and not quota.down)):
            return ""
        if blamed := blamed_size(self._size, result):
            quota.ceilings.told(blamed, self._record.at)
        else:
            suspects = suspects or Suspects()
            halved = Halved(inputs=len(calls), tokens=self._size.tokens, unanswered=len(calls))
            first_half, second_half = Half(suspects, of=halved), Half(suspects, of=halved)
            for index, call in enumerate(calls):
                call.scheduling.half = first_half if 2 * index < len(calls) else second_half
        return "split"

    def outcomes(self, result: Result | None) -> Iterator[CallOutcome[C]]:
        """Each call with its own record and answer. A batch's cost is divided among its calls."""
        attempt, alone = self._record, len(self.calls) == 1
        for index, call in enumerate(self.calls):
            own = attempt if alone else replace(attempt)
            own.waited_s = attempt.at - call.scheduling.ready_at
            own.first = index == 0
            own.usd = self._usd / len(self.calls)
            answer = None
            if result and result.vectors and not self._probing:
                answer = result.vectors[index]
                own.tokens_in = answer.tokens_in
                own.usd = self._usd * answer.tokens_in / max(1, result.answer.tokens_in)
            elif result:
                answer = result.answer if alone else replace(result.answer)
                if own.first:
                    own.tokens_in, own.tokens_out = answer.tokens_in, answer.tokens_out
            if answer:
                credit(answer, own)
            add_to_history(call, own)
            yield call, own, answer


async def check_contract(
    call: Call, result: Result, reception: Reception, checkers: Checkers, *, route: Route
) -> None:
    """Make the result a violation if the answer breaks a promise, unless the route lets it pass."""
    plan, answer, reading = call.plan, result.answer, reception.unchecked
    if reading is None:
        return
    reception.unchecked = None
    assert isinstance(plan.target.endpoint, Generation)
    try:
        contract = plan.target.endpoint.contract(fingerprint.parse(plan.body))
        problem = await violation(contract, reading, checkers, plan.lane.tenant)
    except RecursionError:
        problem = None
    result.checked = problem is not None
    if problem is None:  # It could not be checked, or breaks only what was never promised.
        answer.reusable = False
    elif problem and route.on_violation == "pass":
        answer.reusable = result.checked = False
        call.validation = "failed"
    elif problem:
        result.kind, result.answer = "violated", failed(fault("contract_violation", problem))
        result.answer.tokens_in, result.answer.tokens_out = answer.tokens_in, answer.tokens_out


async def _make_ready(result: Result, reception: Reception) -> None:
    """Wait until there is room to send the answer on, and only then unpack a stream's text."""
    answer = result.answer
    transcript = None if answer.error else reception.transcript
    if transcript is not None:
        size = len(transcript) + len(reception.ending)
    else:
        size = sum(len(each.body) for each in result.vectors or (answer,))
    wait_for_memory = reception.memory.room_to_send(reception, size)
    if wait_for_memory:
        await wait_for_memory
    if transcript is not None:
        answer.body = transcript.read(reception.ending)


def add_to_history(call: Call, attempt: Attempt) -> None:
    """Once a call has many attempts, each that cost nothing replaces the oldest like it."""
    attempts = call.attempts
    if len(attempts) > _MAX_RECORDED and attempt.result in ("unsent", "throttled", "declined"):
        for earlier in attempts:
            if earlier.result == attempt.result and earlier.route == attempt.route:
                attempts.remove(earlier)
                break
    attempts.append(attempt)
    call.running = None
    call.usd += attempt.usd
    call.scheduling.ready_at = attempt.at + attempt.took_s
