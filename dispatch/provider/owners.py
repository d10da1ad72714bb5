"""What a provider call needs to know of who made each id."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

from ...schemas.dialects.state import Made


class IdOwners(Protocol):
    async def remember(self, made: Collection[Made], *, tenant: str, route: str) -> None:
        """Return once every worker can learn that these ids are the tenant's."""
        ...

    async def holders(self, ids: Collection[str], *, tenant: str) -> dict[str, str]:
        """The route that holds each of those ids that the tenant has made."""
        ...
