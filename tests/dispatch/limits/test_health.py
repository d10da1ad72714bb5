"""When a route is called stalled, on a moved clock."""

from types import SimpleNamespace

import pytest

from carpool.dispatch.call import Result
from carpool.dispatch.limits.health import Health
from carpool.dispatch.limits.parallel import Parallelism


class Watched:
    def __init__(self):
        self.health, self.calls = Health(), Parallelism()
        self.quota = SimpleNamespace(
            parallelism=self.calls, down=False, usual_s=0.5, paused_until=0, used_at=0, running=0
        )

    def start(self, name, now):
        self.calls.start(name, inputs=1, now=now)
        self.quota.running, self.quota.used_at = len(self.calls.open), now

    def end(self, name, now, kind=None, status=0):
        self.calls.end(name, answered=kind == "answered", now=now)
        self.quota.running, self.quota.used_at = len(self.calls.open), now
        if kind:
            answer = SimpleNamespace(error=None)
            self.health.end(Result(kind=kind, answer=answer, status=status), now)

    def stalled_since(self, now):
        trouble = self.health.trouble(self.quota, waiting=0, now=now)
        return trouble.since if trouble and trouble.kind == "stalled" else None


@pytest.mark.parametrize(
    ("kind", "status"), [("answered", 200), ("rejected", 400), ("throttled", 429), ("failed", 503)]
)
def test_the_rest_after_any_response_is_no_silence(kind, status):
    route = Watched()
    route.start("first", 100)
    route.end("first", 101, kind, status)
    assert route.stalled_since(102) is None
    route.start("second", 110)
    assert [route.stalled_since(now) for now in (112, 119, 121)] == [None, None, 110]


def test_callers_who_give_up_do_not_end_a_silence():
    route = Watched()
    for now in (100, 104, 108):
        route.start(str(now), now)
        assert route.stalled_since(now + 1) is None
        route.end(str(now), now + 3)
        assert route.stalled_since(now + 3.5) is None
    route.start("last", 112)
    assert route.stalled_since(113) == 100


def test_a_stream_is_silent_from_its_last_part():
    route = Watched()
    route.start("stream", 100)
    route.health.has_streamed = True
    assert [route.stalled_since(now) for now in (109, 118, 120)] == [None, None, 109]
