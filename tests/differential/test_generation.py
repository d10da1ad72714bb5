"""Whatever a provider does, a caller sees the same through Carpool, for no more paid calls.

The differences that are allowed are those in the table of docs/guarantees.md, by their names there:

- repeat: a complete answer is given again to an equal request. It is checked below.
- retry: a call that fails with 429 or 5xx is made again. Such calls are not paid for.
- outage: several different requests that fail are a verdict. So a good one follows each refusal.
- key, contract, cut: no case has a bad key, breaks a promised contract or ends too soon.
- id: the provider's request id is in another header.
- silence: no case is silent for long enough.
- layout: JSON is compared as values.
"""

import pytest

from .rig import both_sides
from .scripted import assert_no_differences, routes_to


@pytest.mark.parametrize(
    "seeds", [range(400), pytest.param(range(400, 6000), marks=pytest.mark.long)], ids=str
)
@pytest.mark.timeout(900)
async def test_a_caller_sees_the_same_for_no_more_paid_calls(kafka, provider, tmp_path, seeds):
    async with both_sides(kafka, provider.url, tmp_path, routes=routes_to(provider)) as sides:
        await assert_no_differences(provider, sides, seeds)
