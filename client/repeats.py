"""A gateway's own copy of the short cache, which answers repeats without a trip through Kafka."""

from __future__ import annotations

import time
from collections.abc import Callable

from ..schemas.errors import Fault
from ..schemas.events.wire import WireReply
from ..schemas.planning import embeddings
from ..schemas.planning.plan import Plan
from ..schemas.stored.answer import from_reply
from ..schemas.stored.audit import AuditRecord, Outcome, Trail
from ..schemas.stored.cache import Cache
from ..schemas.stored.control import Cluster, Message, Purge, Replaced
from .spool import SpooledReply


class Repeats:
    """Whatever is answered or refused here never reaches a worker, so it is audited here."""

    def __init__(self, max_bytes: int, observe: Callable[[AuditRecord], None]) -> None:
        self._cache = Cache(max_bytes)
        self._max_answer_bytes = max_bytes // 8
        self._trail = Trail()
        self._cluster = Cluster()  # Only for its purges.
        self._purged_at = 0.0
        self._observe = observe

    def find(self, plan: Plan, caller: str, request_id: str, trace: str) -> WireReply | None:
        """A cached reply that this request may have, or None. A hit is noted for the audit."""
        entry, options = self._cache.get(plan.fingerprint), plan.resolved.options
        if entry is None or plan.unshared or plan.resolved.ticket or options.refresh:
            return None
        answer, now = entry.answer, time.time()
        if not answer.fresh(now, plan.ttl_s):
            return None
        # A purge is applied answer by answer, since a sweep of the cache would hold up everyone.
        if answer.at <= self._purged_at and self._cluster.purged(answer):
            self._cache.remove(plan.fingerprint)
            return None
        outcome = Outcome(
            caller=caller,
            id=request_id,
            result="cached",
            offset=-1,
            key_name=options.key_name,
            shape=plan.shape,
            traceparent=trace,
            rendered=options.rendered,
        )
        self._trail.hit(answer, outcome, now, options.url)
        return answer.reply("cached", plan.shape, plan.target.endpoint)

    def keep(self, plan: Plan, reply: WireReply) -> None:
        """Cache a final reply, if its worker said that it may be reused."""
        # The worker's word decides, in case its settings have just changed.
        if (
            not reply.reusable_until
            or reply.fingerprint != plan.fingerprint
            or plan.resolved.ticket
        ):
            return
        known = self._cache.get(plan.fingerprint)
        # A vector's time is extended whenever its model has been checked.
        if known and (known.answer.at, known.answer.until) >= (
            reply.answered_at or 0,
            reply.reusable_until,
        ):
            return
        if isinstance(reply, SpooledReply) and reply.size > self._max_answer_bytes:
            return
        answer = from_reply(reply)
        if plan.batch_key:
            answer.form = "vector"
            answer.body, _, answer.reported_model = embeddings.vector_of(reply)
        answer.key = answer.fingerprint = plan.fingerprint
        answer.flight = reply.flight or ""
        answer.tenant, answer.model = plan.lane.tenant, plan.lane.model
        answer.at, answer.until = reply.answered_at or 0, reply.reusable_until
        # Replies and purges come by different topics, so a purge can overtake its answer.
        if not self._cluster.purged(answer):
            self._cache.put(answer)

    def refused(self, tenant: str, outcome: Outcome, why: Fault, plan: Plan | None = None) -> None:
        self._trail.unanswered(tenant, outcome, why, time.time(), plan)

    def hear(self, message: Message) -> None:
        """Apply a message from `control` that withdraws cached answers."""
        if isinstance(message, Purge):
            self._cluster.apply(message, message.at)
            self._purged_at = max(self._purged_at, message.at)
        elif isinstance(message, Replaced):
            self._cache.remove(message.fingerprint)

    def take_audit(self) -> list[AuditRecord]:
        """The records of the hits and refusals since the last call."""
        self._cache.expire(time.time())
        records = self._trail.take()
        for record in records:
            self._observe(record)
        return records
