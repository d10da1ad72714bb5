"""The ways in which providers enforce a limit, each as a `decide` for the rig's provider."""

import math
from collections import deque

from tests.dispatch.rig import Reply, completion, error
from tests.rigs.zoo import Bucket, FixedWindow
from tests.rigs.zoo_loads import work_in


def played_by(provider, *, own_latency=True):
    """One of the zoo's providers decides. Without `own_latency`, the rig's sets the time."""

    def decide(call):
        work = work_in(call.body)
        status, after_s, headers = provider.call(call.at, work)
        reply = error(status) if status != 200 else Reply()
        if status == 200 and work.output_cap:
            reply = completion(call.prompt, tokens=(work.prompt_tokens, 10))
        reply.headers, reply.after_s = headers, after_s if own_latency else None
        return reply

    return decide


def bucket(per_s, burst, retry_after=1, headers=False):
    provider = Bucket(per_s=per_s, burst=burst, retry_after_s=retry_after, headers=headers)
    return played_by(provider, own_latency=False)


def fixed_window(limit, span_s, hints=True):
    provider = FixedWindow(limit=limit, span_s=span_s, hints=hints, phase_s=1.5)
    return played_by(provider, own_latency=False)


def sliding_window(limit, span_s, hints=True):
    admitted = deque(maxlen=limit)

    def decide(call):
        if len(admitted) == limit and (wait_s := admitted[0] + span_s - call.at) > 0:
            return error(429, retry_after=math.ceil(wait_s) if hints else None)
        admitted.append(call.at)

    return decide


def script(*replies):
    """These replies in turn, and then right answers."""
    pending = iter(replies)
    return lambda call: next(pending, None)
