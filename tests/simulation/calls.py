"""The dispatcher and the provider behind it. A call runs until it is told to end."""

import json
from dataclasses import dataclass, field

from carpool.schemas.errors import fault
from carpool.schemas.stored.answer import STREAM, Answer, failed
from carpool.schemas.stored.audit import Attempt
from carpool.streams.core.flights.columns import InputCall

DIMENSIONS = 2


@dataclass(eq=False)
class Sending:
    """One attempt at a call."""

    call: object
    number: int = 0  # Among all the provider's calls, once it has been sent.
    text: bytes = b""
    gate: object = None  # The checkpoint that a state-changing call waits for.
    cancelled: bool = False
    tenant: str = field(init=False)
    prompt: str = field(init=False)

    def __post_init__(self):
        plan = self.call.plan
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


class Dispatcher:
    def __init__(self, worker, sent):
        self._worker, self._sent = worker, sent
        self.queued, self.running = {}, []

    def submit(self, call, first=False):
        if not call.active:
            call.active = True
            self.queued[call] = None

    def abort(self, call):
        call.wanted = False
        if call in self.queued:
            del self.queued[call]
            call.active = False
        elif call.running and not call.plan.batch_key:
            call.running.cancelled = True

    def start(self, call):
        del self.queued[call]
        if not call.wanted:
            return self._drop(call)
        own = [each.call for each in self.running if each.call.listener is call.listener]
        assert not any(_key_of(each) == _key_of(call) and _is_live(each) for each in own), (
            "two live calls for one key"
        )
        self.running.append(sending := Sending(call))
        call.running = sending
        if call.plan.changes_state:
            call.listener.before_acting(call)
            sending.gate = self._worker.ask_checkpoint()
        else:
            self._send(sending)

    def _send(self, sending):
        self._sent.append(sending)
        sending.number = len(self._sent)

    def advance(self, sending, fails=False):
        """Take an attempt one step: to the provider, through a chunk, or to its end.

        `fails` may be the code to fail with.
        """
        call = sending.call
        if sending.cancelled:
            self._end(sending, "cancelled")
            self._drop(call)
        elif not sending.number:
            if sending.gate.succeeded and call.wanted:
                self._send(sending)
            elif sending.gate.succeeded is not None:
                self.retry(sending, "unsent")
        elif call.plan.stream and len(sending.text) < 20 and not fails:
            chunk = sending.said.encode()[len(sending.text) :][:10]
            sending.text += chunk
            call.listener.on_part(call, f"a{sending.number}", chunk)
        else:
            self._end(sending, "rejected" if fails else "answered")
            call.active = False
            answer = (
                failed(fault("provider_error" if fails is True else fails, "Refused"))
                if fails
                else _answer(sending, self._worker.model)
            )
            answer.attempt = f"a{sending.number}"
            call.listener.on_answer(call, answer, self._worker.now())

    def retry(self, sending, result="throttled"):
        self._end(sending, result)
        if sending.number:
            self._sent[sending.number - 1] = None  # It did not run.
        if sending.call.wanted:
            self.queued[sending.call] = None
        else:
            self._drop(sending.call)

    def _end(self, sending, result):
        call = sending.call
        self.running.remove(sending)
        call.running = None
        attempt = Attempt(
            id=f"a{sending.number}",
            route="main",
            model="m",
            at=self._worker.now(),
            waited_s=0,
            result=result,
        )
        call.attempts.append(attempt)
        call.listener.on_attempt(call, attempt)

    def _drop(self, call):
        call.active = False
        call.listener.on_dropped(call, self._worker.now())


def _flight_of(call):
    return call.flight if isinstance(call, InputCall) else call.listener._by_call[call]


def _key_of(call):
    return call.plan.fingerprint if isinstance(call, InputCall) else _flight_of(call).key


def _is_live(call):
    return not _flight_of(call).done


def _answer(sending, model):
    plan = sending.call.plan
    if plan.batch_key:
        vector = model(f"{sending.tenant} {sending.prompt}")
        return Answer(v=1, form="vector", body=vector, model="m", tokens_in=1, reusable=True)
    form, content_type = ("text", STREAM) if plan.stream else ("json", "")
    return Answer(
        v=1,
        form=form,
        http_status=200,
        body=sending.said.encode(),
        content_type=content_type,
        reusable=True,
    )
