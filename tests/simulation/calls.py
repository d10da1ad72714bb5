"""The dispatcher and the provider behind it. A call runs until it is told to end."""

import json
from dataclasses import dataclass, field

from carpool.schemas.errors import fault
from carpool.schemas.stored.answer import STREAM, Answer, failed
from carpool.schemas.stored.audit import Attempt
from carpool.workflows.simulator import vector_for

DIMENSIONS = 2


@dataclass(eq=False)
class Call:
    flight: object
    number: int = 0  # Among all the provider's calls, once it has been sent.
    text: bytes = b""
    gate: object = None  # The checkpoint that a state-changing call waits for.
    cancelled: bool = False
    tenant: str = field(init=False)
    prompt: str = field(init=False)

    def __post_init__(self):
        plan = self.flight.plan
        self.tenant = plan.resolved.tenant
        self.prompt = (
            json.loads(plan.input_json) if plan.batch_key else prompt_of(json.loads(plan.body))
        )

    @property
    def said(self):
        """Names the question and the call, so that any mix-up shows."""
        return json.dumps({"tenant": self.tenant, "prompt": self.prompt, "call": self.number})


def prompt_of(body):
    return body.get("input") or body["messages"][0]["content"]


class Calls:
    def __init__(self, worker, sent):
        self._worker, self._sent = worker, sent
        self.queued, self.running = {}, []

    def submit(self, flight, first=False):
        if not flight.active:
            flight.active = True
            self.queued[flight] = None

    def abort(self, flight):
        flight.wanted = False
        if flight in self.queued:
            del self.queued[flight]
            flight.active = False
        elif flight.running and not flight.plan.batch_key:
            flight.running.cancelled = True

    def start(self, flight):
        del self.queued[flight]
        if not flight.wanted:
            return self._drop(flight)
        rivals = [c for c in self.running if c.flight.key == flight.key and not c.flight.done]
        assert not any(c.flight.home is flight.home for c in rivals), "two live calls for one key"
        self.running.append(call := Call(flight))
        flight.running = call
        if flight.plan.changes_state:
            flight.home.mark(flight, acting=True, lease_until=flight.lease_until)
            call.gate = self._worker.ask_checkpoint()
        else:
            self._send(call)

    def _send(self, call):
        self._sent.append(call)
        call.number = len(self._sent)

    def advance(self, call, fails=False):
        """Take the call one step: to the provider, through a chunk, or to its end."""
        flight = call.flight
        if call.cancelled:
            self._end(call, "cancelled")
            self._drop(flight)
        elif not call.number:
            if call.gate.succeeded and flight.wanted:
                self._send(call)
            elif call.gate.succeeded is not None:
                self.retry(call, "unsent")
        elif flight.plan.stream and len(call.text) < 20 and not fails:
            chunk = call.said.encode()[len(call.text) :][:10]
            call.text += chunk
            flight.home.on_part(flight, f"a{call.number}", chunk)
        else:
            self._end(call, "rejected" if fails else "answered")
            flight.active = False
            answer = failed(fault("provider_error", "Refused")) if fails else _answer(call)
            answer.attempt = f"a{call.number}"
            flight.home.finish(flight, answer, self._worker.now())

    def retry(self, call, result="throttled"):
        self._end(call, result)
        if call.number:
            self._sent[call.number - 1] = None  # It did not run.
        if call.flight.wanted:
            self.queued[call.flight] = None
        else:
            self._drop(call.flight)

    def _end(self, call, result):
        flight = call.flight
        self.running.remove(call)
        flight.running = None
        attempt = Attempt(
            id=f"a{call.number}",
            route="main",
            model="m",
            at=self._worker.now(),
            waited_s=0,
            result=result,
        )
        flight.attempts.append(attempt)
        flight.home.on_attempt(flight, attempt)

    def _drop(self, flight):
        flight.active = False
        flight.home.on_dropped(flight, self._worker.now())


def _answer(call):
    plan = call.flight.plan
    if plan.batch_key:
        vector = vector_for(f"{call.tenant} {call.prompt}", DIMENSIONS)
        return Answer(v=1, form="vector", body=vector, tokens_in=1, reusable=True)
    form, content_type = ("text", STREAM) if plan.stream else ("json", "")
    return Answer(
        v=1,
        form=form,
        http_status=200,
        body=call.said.encode(),
        content_type=content_type,
        reusable=True,
    )
