"""Learning whether a route that Carpool does not know sends float32 as base64.

Base64 is a quarter of the size of floats and needs no parsing. But some servers refuse it, others
fill it with another type of number, and each vector may also go to a caller who wants floats. So
floats come first, and show how wide a vector is. Then one call tries base64, which must give four
bytes for each of those floats.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from ...schemas.planning.plan import Plan
from ..call import Result

# How a server may refuse a field's value.
_REFUSALS = (400, 415, 422, 500, 501)
_MAX_REMEMBERED = 1024

_Name = tuple[str, int]  # A model, and a hash of the options.


class Encodings:
    """Those of one route."""

    def __init__(self) -> None:
        self._vector_bytes: dict[_Name, int] = {}  # As the latest call for floats showed.
        self._base64_works: dict[_Name, bool] = {}  # False also while it is being tried.

    async def call(
        self, plans: list[Plan], body: bytes, post: Callable[[bytes], Awaitable[Result]]
    ) -> Result:
        """Post a merged body that asks for floats, or in its place one that asks for base64."""
        endpoint, name = plans[0].target.embedding, (plans[0].lane.model, hash(plans[0].batch_key))
        if len(self._vector_bytes) + len(self._base64_works) > _MAX_REMEMBERED:
            self._vector_bytes.clear()
            self._base64_works.clear()
        if all(plan.shape.endswith(endpoint.base64_shape) for plan in plans):
            if self._base64_works.get(name):
                return await post(endpoint.in_base64(body))
            if name in self._vector_bytes and name not in self._base64_works:
                return await self._try(name, post, floats=body, base64=endpoint.in_base64(body))
        result = await post(body)
        if result.vectors:
            self._vector_bytes[name] = len(result.vectors[0].body)
        return result

    async def _try(
        self,
        name: _Name,
        post: Callable[[bytes], Awaitable[Result]],
        *,
        floats: bytes,
        base64: bytes,
    ) -> Result:
        expected, works = self._vector_bytes.pop(name), None
        self._base64_works[name] = False
        try:
            tried = await post(base64)
            if tried.vectors and len(tried.vectors[0].body) == expected:
                works = True
                return tried
            if not tried.model_answered and tried.status not in _REFUSALS:
                return tried
            result = await post(floats)
            result.resent = True
            if result.vectors:  # Otherwise the encoding was not at fault.
                works = False
                result.answer.tokens_in += tried.answer.tokens_in
            return result
        finally:
            if works is None:
                self._base64_works.pop(name, None)
            else:
                self._base64_works[name] = works
