"""The ways in which providers enforce a limit, each as a `decide` for the rig's provider."""

import math
from collections import Counter, deque

from tests.dispatch.rig import Reply, error


def bucket(per_s, burst, retry_after=1, headers=False):
    level, filled_at = burst, 0

    def decide(call):
        nonlocal level, filled_at
        level, filled_at = min(burst, level + (call.at - filled_at) * per_s), call.at
        reply = Reply() if level >= 1 else error(429, retry_after=retry_after)
        level -= reply.status == 200
        if headers:
            reply.headers["x-ratelimit-limit-requests"] = str(round(per_s * 60))
            reply.headers["x-ratelimit-remaining-requests"] = str(int(level))
        return reply

    return decide


def fixed_window(limit, span_s, hints=True):
    used = Counter()

    def decide(call):
        if used[call.at // span_s] >= limit:
            return error(429, retry_after=math.ceil(-call.at % span_s) if hints else None)
        used[call.at // span_s] += 1

    return decide


def sliding_window(limit, span_s, hints=True):
    admitted = deque(maxlen=limit)

    def decide(call):
        if len(admitted) == limit and (wait_s := admitted[0] + span_s - call.at) > 0:
            return error(429, retry_after=math.ceil(wait_s) if hints else None)
        admitted.append(call.at)

    return decide


def at_once(limit):
    return lambda call: error(429) if call.running > limit else None


def script(*replies):
    """These replies in turn, and then right answers."""
    pending = iter(replies)
    return lambda call: next(pending, None)
