"""The verdict, from nothing but what the callers and the provider saw.

The provider ends each answer with the number of its call. So an answer shows which question it
was made for, and two answers show whether they came from one call.
"""

import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

from carpool.workflows.simulator import answer_for, vector_for

# What a caller may be told when a provider misbehaves or a process dies. Anything else is wrong.
EXCUSES = {
    "provider_error",
    "provider_unavailable",
    "bad_answer",
    "stream_broken",
    "outcome_unknown",
}


def signed(prompt, call_number):
    return f"{answer_for(prompt)} @{call_number}"


def _brief(prompt):
    """What is remembered of a prompt. The short form of a long one has its hash."""
    return prompt if len(prompt) < 100 else answer_for(prompt)


@dataclass
class Verdict:
    requests: Counter
    errors: Counter
    calls: int
    repeated_calls: int
    lost: list
    wrong: list
    crossed: list
    acted_twice: list
    exits: list = field(default_factory=list)  # Parts that stopped of their own accord.
    faults: Counter = field(default_factory=Counter)
    exposed: int = 0
    features: Counter = field(default_factory=Counter)  # How often the provider saw each at work.

    @property
    def failures(self):
        names = ("lost", "wrong", "crossed", "acted_twice", "exits")
        return {name: getattr(self, name) for name in names}

    @property
    def passed(self):
        return not any(self.failures.values())

    def __str__(self):
        def tally(name, counts):
            each = ", ".join(f"{kind} {count:,}" for kind, count in counts.most_common())
            return f"{name:<16}{counts.total():>12,}   {each}"

        lines = [tally("requests", self.requests), tally("faults", self.faults)]
        lines.append(tally("error replies", self.errors))
        lines.append(f"{'provider calls':<16}{self.calls:>12,}")
        lines.append(tally("of note", self.features))
        lines.append(f"{'repeated calls':<16}{self.repeated_calls:>12,}")
        lines.append(f"{'open at a loss':<16}{self.exposed:>12,}")
        for name, found in self.failures.items():
            lines.append(f"{name.replace('_', ' '):<16}{len(found):>12,}")
            lines += [f"    {each}" for each in found[:5]]
        return "\n".join(lines)


class Checker:
    """Is told of every request, call and reply, and judges each reply as it comes."""

    def __init__(self, evidence=None):
        self._evidence = evidence
        self.features = Counter()
        self.requests, self.errors = Counter(), Counter()
        self.waiting = set()
        # Those that were unanswered when Kafka lost records. They may be lost, but never wrong.
        self.exposed = set()
        self.unguarded = set()  # Those of them whose guards may have been among the records.
        self.losses = 0  # How often Kafka has lost records.
        self.bugs = 0  # Each may fail a record, and with it a flight and its waiters.
        self._lost, self._wrong, self._crossed = [], [], []
        self._prompts = {}  # By call number.
        self._calls = Counter()  # By prompt, less those that the provider spoilt itself.
        self._state_changes = Counter()
        self._askers = defaultdict(set)  # By prompt: who may not share a call with each other.
        self._served = {}  # By call number: the first asker that got it.
        self._keys = {}  # By tenant and idempotency key: the first answer.
        self._embedded = defaultdict(set)  # By text: the tenants that got its vector.
        self._makers = {}  # By id: the tenant that made it.
        self._doubtful_ids = set()
        self._routes = {}  # By call number.
        self._cancelling, self._cancelled = (), set()

    @property
    def has_findings(self):
        return bool(self._wrong or self._crossed)

    def note(self, **facts):
        if self._evidence:
            self._evidence.note(**facts)

    @contextmanager
    def cancelling(self, start):
        """Requests whose names have this start may be cancelled, if sent before the block ends."""
        self._cancelling = start
        try:
            yield
        finally:
            self._cancelling = ()
            self._cancelled.update(name for name in self.waiting if name.startswith(start))

    def kafka_lost_records(self, guards, commits):
        """Without both its guard and its commit, even a finished request looks like a new one."""
        self.losses += 1
        if guards:
            self.unguarded |= self.waiting | (set(self._state_changes) if commits else set())
        self.exposed |= self.waiting
        self.waiting.clear()
        self._keys.clear()
        self._doubtful_ids.update(self._makers)

    # What the provider saw

    def called(self, number, prompts, *, acts, spoilt, route=""):
        """`acts`: it changes state. `spoilt`: the provider will give no usable answer."""
        prompts = list(map(_brief, prompts))
        self.note(call=number, route=route, prompts=prompts, spoilt=spoilt)
        self._prompts[number], self._routes[number] = prompts[0], sys.intern(route)
        self._calls.update(() if spoilt else prompts)
        self._state_changes.update(prompts if acts else ())

    def spoilt(self, prompts):
        self._calls.subtract(map(_brief, prompts))

    def reached(self, *, id, tenant):
        """A call named a stored thing."""
        if self._makers.get(id) != tenant:
            self.crossed(id, f"{tenant} reached the provider with an id of {self._makers.get(id)}")

    # What the callers saw

    def made(self, tenant, id):
        self._makers[id] = tenant

    def tried(self, name, tenant, id, *, allowed):
        """A tenant asked for a stored thing, and was served or else forbidden."""
        maker = self._makers[id]
        if allowed and tenant != maker:
            self.crossed(name, f"{tenant} used an id of {maker}")
        elif not allowed and tenant == maker and not self.may_have_lost(name, id):
            self.wrong(name, f"{tenant} was refused its own id")

    def may_have_lost(self, name, id):
        return id in self._doubtful_ids or name in self.exposed

    def sent(self, kind, names):
        self.requests[kind] += len(names)
        self.waiting.update(names)

    def asked(self, tenant, prompt, alone=""):
        """`alone` names a request that must have a call to itself."""
        self._askers[_brief(prompt)].add((tenant, alone))

    def answered(self, name, tenant, prompt, text, *, alone="", key=""):
        self.waiting.discard(name)
        number = text.rpartition(" @")[2]
        if text != signed(prompt, number) or self._prompts.get(int(number)) != _brief(prompt):
            return self.wrong(name, f"asked {prompt[:60]!r}, and got {text[:80]!r}")
        first_tenant, first_alone = self._served.setdefault(number, (tenant, alone))
        if first_tenant != tenant:
            self.crossed(name, f"{tenant} got call {number}, and so did {first_tenant}")
        elif first_alone != alone:
            self.wrong(name, f"shares call {number} with {first_alone}")
        elif (
            key and name not in self.exposed and self._keys.setdefault((tenant, key), text) != text
        ):
            self.wrong(name, f"the key {key} has two answers")

    def embedded(self, name, tenant, texts, vectors):
        self.waiting.discard(name)
        if vectors != [vector_for(text, 8) for text in texts]:
            return self.wrong(name, f"got other vectors than those of {texts}")
        for text in texts:
            self._embedded[text].add(tenant)
            if len(self._embedded[text]) > self._calls[text]:
                self.crossed(name, f"two tenants got {text!r} from one call")

    def got_bytes(self, name, got, wanted):
        self.waiting.discard(name)
        if got != wanted:
            self.wrong(name, f"got {len(got)} bytes that are not the {len(wanted)} that were due")

    def routed(self, name, text, route):
        """The route that a reply names must be the one that made its call."""
        if route != (called := self._routes.get(int(text.rpartition(" @")[2]))):
            self.wrong(name, f"names the route {route}, and was answered on {called}")

    def broke_off(self, name, prompt, text):
        """A stream that is cut short must still have been the start of the right answer."""
        if not f"{answer_for(prompt)} @".startswith(text.rstrip("0123456789")[:60]):
            self.wrong(name, f"asked {prompt[:60]!r}, and got {text[:80]!r}")

    def failed(self, name, code):
        if name not in self.waiting:
            return  # The first final reply counts.
        self.waiting.remove(name)
        self.errors[code] += 1
        self.note(failed=name, code=code)
        if code == "cancelled" and (name.startswith(self._cancelling) or name in self._cancelled):
            return
        if name in self.exposed or (code == "internal" and self.errors[code] <= 10 * self.bugs):
            return
        if code in ("expired", "not_found", "lost"):  # No deadline is near, and every job exists.
            self._found(self._lost, name, code)
        elif code not in EXCUSES:
            self.wrong(name, f"failed with {code}")

    def wrong(self, name, why):
        self.waiting.discard(name)
        self._found(self._wrong, name, why)

    def crossed(self, name, why):
        self._found(self._crossed, name, why)

    def _found(self, findings, name, why):
        findings.append(f"{name}: {why}")
        if self._evidence:
            self._evidence.keep(name=name, why=why)

    def verdict(self):
        repeated = sum(max(0, n - len(self._askers[prompt])) for prompt, n in self._calls.items())
        return Verdict(
            requests=self.requests,
            errors=self.errors,
            calls=len(self._prompts),
            repeated_calls=repeated,
            lost=[*self._lost, *sorted(self.waiting - self.exposed)],
            exposed=len(self.exposed),
            features=self.features,
            wrong=self._wrong,
            crossed=self._crossed,
            acted_twice=[
                p for p, n in self._state_changes.items() if n > 1 and p not in self.unguarded
            ],
        )
