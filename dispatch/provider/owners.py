"""Noting the ids that an answer brings, before any caller can see them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Protocol

from ...schemas.bodies.fingerprint import Json
from ...schemas.dialects.state import Made
from ...schemas.planning.plan import Plan
from ...schemas.planning.references import BATCH_INPUT


class IdOwners(Protocol):
    def guards(self, route: str) -> bool:
        """Whether tenants share its account, and each may see only what it has made."""
        ...

    async def remember(self, made: Collection[Made], *, tenant: str, route: str) -> None:
        """Return once every worker can learn that these ids are the tenant's."""
        ...

    async def owned(self, ids: Collection[str], *, tenant: str, route: str) -> set[str]:
        """Those of a route's ids that the tenant has made."""
        ...


class NewIds:
    """Those of one attempt."""

    def __init__(self, owners: IdOwners, *, plan: Plan, route: str) -> None:
        self._owners, self._plan, self._route = owners, plan, route
        self._seen: set[Made] = set()
        self.unsaved: list[Made] = []

    def see(self, data: Json) -> None:
        """Look through a whole answer, or one event of a stream."""
        made = [each for each in self._plan.target.endpoint.made(data) if each not in self._seen]
        if made and self._owners.guards(self._route):
            # Some servers let a caller choose an id, and it could choose another tenant's.
            sent = _unescaped(self._plan.body)
            made = [each for each in made if f'"{each.id}"' not in sent]
        if self._plan.is_batch_input:
            made += [Made(id=BATCH_INPUT + each.id) for each in made]
        self.add(made)

    def add(self, made: Iterable[Made]) -> None:
        for each in made:
            if each not in self._seen:
                self._seen.add(each)
                self.unsaved.append(each)

    async def save(self) -> None:
        made, self.unsaved = self.unsaved, []
        await self._owners.remember(made, tenant=self._plan.lane.tenant, route=self._route)


def _unescaped(body: bytes) -> str:
    """JSON in which each ASCII character stands as itself, however its sender spelt it."""
    return body.decode("raw_unicode_escape", errors="replace").replace("\\/", "/")
