"""What the dispatcher knows of a flight, and what it tells the flight's owner."""

from __future__ import annotations

from asyncio import Task
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import msgspec

from ..schemas.bodies.transcript import Transcript
from ..schemas.errors import Fault
from ..schemas.planning.plan import Plan
from ..schemas.settings.prices import Usage
from ..schemas.stored.answer import Answer
from ..schemas.stored.audit import Attempt
from ..schemas.stored.discounts import BatchEntry

C = TypeVar("C", bound="Call")

Kind = Literal[
    "answered",
    "throttled",  # Wait, then send it again.
    "rejected",  # The same request would be refused again.
    "exhausted",  # The day's quota or the money is gone.
    "unsent",  # It never reached the provider, so sending it again is free.
    "failed",  # The provider is in trouble, and the call may have run.
    "violated",  # The answer breaks the contract that the request set.
    "declined",  # It asked for a discount that is not to be had now. It may ask otherwise.
]


class Step(NamedTuple):
    """One place where a call can be made."""

    route: str
    model: str


class Result(msgspec.Struct):
    """How an attempt ended."""

    kind: Kind
    answer: Answer  # What callers get if nothing more is tried.
    status: int = 0
    wait_s: float | None = None
    headers: Mapping[str, str] | None = None
    checked: bool = False  # There was a contract to check.
    may_have_acted: bool = False  # It failed, but state may have changed, whatever `kind` says.
    in_doubt: bool = False  # The refusal may be this request's alone, or the first of many.
    too_large: bool = False  # It may have timed out or been throttled for its batch's size alone.
    refused_alone: bool = False  # Its 429 is a stray, or one of many while others are answered.
    resent: bool = False  # It took two calls, since the first asked for base64 in vain.
    vectors: list[Answer] | None = None
    usage: Usage | None = None  # As reported, if there is more to it than the answer's tokens.
    written: int = 0  # Characters of answer, to guess from if the provider reports no usage.

    @property
    def model_answered(self) -> bool:
        """Whether the provider did the work, even if its answer breaks a contract."""
        return self.kind in ("answered", "violated")


def credit(answer: Answer, attempt: Attempt) -> Answer:
    """Note on an answer which attempt it came from."""
    answer.route, answer.model, answer.attempt = attempt.route, attempt.model, attempt.id
    answer.provider_request_id = attempt.provider_request_id
    return answer


@dataclass(slots=True)
class Suspects:
    """The inputs of one refused batch, while the bad ones among them are sought."""

    refusals: list[Answer] = field(default_factory=list[Answer])
    tested: bool = False  # Something was accepted, or a harmless input has been sent.
    verdict: Answer | None = None  # Set if the options are at fault: it holds for every input.


@dataclass(slots=True)
class Halved:
    """A refused batch. If all its inputs are answered in its halves, its size was at fault."""

    inputs: int
    tokens: int
    unanswered: int


@dataclass(frozen=True, slots=True, eq=False)
class Half:
    """One half of a refused batch. Its calls go out only with each other."""

    suspects: Suspects
    of: Halved


class Queue(Protocol):
    def leave(self, place: Place[Any]) -> None: ...


class Place(msgspec.Struct, Generic[C], eq=False):
    """An entry in a queue. A call leaves by emptying it, which needs no search."""

    queue: Queue
    priority: int  # As it was when the call was queued.
    movable: bool  # Any member of its pool may take it.
    call: C | None


class BatchJournal(Protocol):
    """Where the batches of some calls outlive this worker: their partition's journal."""

    @property
    def owned(self) -> bool:
        """Once it is not, another worker goes on with its batches."""
        ...

    @property
    def ready(self) -> bool:
        """Every call that a former owner left unfinished has been submitted again."""
        ...

    def write(self, entry: BatchEntry, now: float) -> None:
        """After the next checkpoint it is durable, as are the answers that were given before."""

    def erase(self, entry: BatchEntry) -> None: ...

    def audit_unclaimed(self, entry: BatchEntry, attempt: Attempt, now: float) -> None:
        """A row was billed, but its call had left."""


@dataclass(slots=True)
class Deal:
    """The discounts that a call's next attempt asks for, and who waits to hear how it goes."""

    on_work: Callable[[], None]  # The provider has read the prompt.
    on_end: Callable[[], None]  # The call goes back to its owner.
    marks: tuple[int, ...] = ()  # The blocks of its prompt that get a cache marker.
    flex: bool = False
    runs_flex: bool = False  # Its latest attempt did ask for it, as one on a fallback may not.
    fell_back: bool = False  # It has given up on flex, and must not get it by default.


class Scheduling(msgspec.Struct):
    """The dispatcher's own notes on a call. The owner neither reads nor writes them."""

    place: Place[Any] | None = None  # Set while it is queued.
    ready_at: float = 0  # Since when it has waited for its next attempt.
    half: Half | None = None
    deal: Deal | None = None


class Call(msgspec.Struct, eq=False, kw_only=True):
    """One request to a provider, through all of its attempts."""

    # Written by the owner, who submits the call again after changing `priority` or `soonest`.
    id: str
    plan: Plan
    priority: int
    trace: str = ""
    wanted: bool = True  # Otherwise no new attempt is made.
    soonest: float = inf  # No waiter's deadline is earlier.
    # For an input to embed: how many its request had. 0 if it is one row of many, as of a file.
    request_inputs: int = 0
    part_of_a_call: float = 1  # What it would have been, unmerged. For the audit.
    urgent: bool = False  # Someone waits who did not ask for economy. Then it is submitted again.
    journal: BatchJournal | None = None  # Without one, it goes in no batch.
    key: str = ""  # Names it after a crash, if its fingerprint does not.

    # Written by the dispatcher, for the owner to read.
    active: bool = False  # Queued, backing off or running.
    running: Task[Result] | None = None
    route: str = ""  # Of its latest attempt.
    provider_request_id: str = ""  # Of the attempt that is being streamed.
    attempts: list[Attempt] = []
    usd: float = 0  # Of all its attempts.
    validation: str = ""  # `passed` or `failed`, if it had a contract to check.
    transcript: Transcript | None = None  # Of the running attempt, up to its latest part.
    # Callers have seen part of it, so it cannot be tried again. An owner that shows the parts to
    # nobody may clear this.
    streamed: bool = False

    scheduling: Scheduling = msgspec.field(default_factory=Scheduling)

    @property
    def step(self) -> Step:
        """The route and model that it asked for."""
        return Step(route=self.plan.lane.route, model=self.plan.lane.model)

    def note_check(self, result: Result) -> None:
        if result.checked:
            self.validation = "failed" if result.kind == "violated" else "passed"

    def deactivate(self) -> None:
        self.active = False
        if deal := self.scheduling.deal:
            deal.on_end()


C_contra = TypeVar("C_contra", bound=Call, contravariant=True)


class Owner(Protocol[C_contra]):
    """Whoever submits calls. Only `before_acting` may wait."""

    def on_answer(self, call: C_contra, answer: Answer) -> None:
        """The call has its final answer, which may be an error, and is no longer active."""

    def on_part(self, call: C_contra, attempt: str, data: bytes) -> None:
        """Some events of a streamed answer have come."""

    def on_attempt(self, call: C_contra, attempt: Attempt) -> None:
        """An attempt has ended. What follows it has not yet been decided."""

    def on_delay(self, call: C_contra, until: float, why: Fault) -> None:
        """No attempt will start before `until`."""

    def on_outage(self, call: C_contra, why: Fault) -> None:
        """Its routes have been down for longer than an impatient caller waits."""

    def on_dropped(self, call: C_contra) -> None:
        """It was not wanted when its turn came, and is no longer active."""

    async def before_acting(self, call: C_contra) -> bool:
        """Make it durable that a state-changing attempt begins. False: do not begin."""
        ...
