"""Who made each id, and so whether a call may be made, and on which route."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from msgspec.structs import replace

from ..schemas.dialects.passing import BATCH, NO_MODEL, UNNAMED
from ..schemas.dialects.state import Made
from ..schemas.errors import Refusal
from ..schemas.planning.plan import Plan
from ..schemas.planning.planner import matches
from ..schemas.planning.references import SharedAccounts, not_owned
from ..schemas.settings.accounts import account_of
from ..schemas.settings.models import Settings
from ..schemas.stored.owners import REMEMBERED_S, OwnerRecord, owner_key
from . import routing

_NO_RECORDS = (
    "refers to state in an account that tenants share. Add the topic owners, so that each may use "
    "what it has made, or see allow_state"
)


class OwnerRecords(Protocol):
    """By `owner_key`. Once `write` has returned in any worker, `find` has them in every one."""

    def known(self, key: bytes) -> OwnerRecord | None:
        """Without waiting, and so perhaps without another worker's latest."""
        ...

    async def find(self, keys: Collection[bytes]) -> dict[bytes, OwnerRecord]: ...

    async def write(self, records: Mapping[bytes, OwnerRecord]) -> None: ...


class Owners:
    """The `IdOwners` of a worker's providers, and the check that a call passes before them."""

    def __init__(
        self, settings: Settings, records: OwnerRecords | None, clock: Callable[[], float]
    ) -> None:
        """While there are no `records`, nothing is remembered, and no tenant owns any id."""
        self._settings, self.records, self._clock = settings, records, clock
        policy = settings.policy()
        self._guarded = SharedAccounts(policy).guarded
        self._identities = {name: route.identity for name, route in policy.routes.items()}
        # Routes with one address and one key hold the same things.
        self._stores = {
            name: (self._identities[name], account_of(name, route))
            for name, route in settings.routes.items()
        }

    def guards(self, route: str) -> bool:
        return route in self._guarded

    async def remember(self, made: Collection[Made], *, tenant: str, route: str) -> None:
        if self.records is None:
            return
        lasting = OwnerRecord(v=1, route=route, identity=self._identities[route])
        until = self._clock() + REMEMBERED_S
        brief = OwnerRecord(v=1, route=route, identity=lasting.identity, until=until)
        news: dict[bytes, OwnerRecord] = {}
        for each in made:
            known = self.records.known(key := owner_key(tenant, each.id))
            is_known = known and (known.route, known.identity) == (route, lasting.identity)
            if not (known and is_known and (known.until is None) == each.lasting):
                news[key] = lasting if each.lasting else brief
        if news:
            await self.records.write(news)

    async def owned(self, ids: Collection[str], *, tenant: str, route: str) -> set[str]:
        holders = await self._holders(ids, tenant)
        return {id for id, holder in holders.items() if self._stores[holder] == self._stores[route]}

    async def placed(self, plan: Plan) -> Plan:
        """The plan, moved to the route that holds its ids. Raises Refusal if it may not be made."""
        holders = await self._holders({each.id for each in plan.references}, plan.lane.tenant)
        try:
            moved = self._moved(plan, holders=sorted(set(holders.values())))
            self._check_owned(moved, holders)
        except Refusal:
            if self.guards(plan.lane.route):
                raise
            # Its own route is open to it, and may have the ids too: two keys can open one account.
            return plan
        return moved

    def _check_owned(self, plan: Plan, owned: Collection[str]) -> None:
        for reference in plan.references if self.guards(plan.lane.route) else ():
            if self.records is None:
                raise Refusal("forbidden", f"{reference.field} {_NO_RECORDS}")
            if reference.id not in owned:
                raise not_owned(reference)

    async def _holders(self, ids: Collection[str], tenant: str) -> dict[str, str]:
        """For each of those ids that the tenant has made, a route on which it can reach it."""
        if self.records is None:
            return {}
        by_key = {owner_key(tenant, id): id for id in ids if id}
        records = await self.records.find(by_key.keys())
        routes = {by_key[key]: self._route_of(record, tenant) for key, record in records.items()}
        return {id: route for id, route in routes.items() if route}

    def _route_of(self, record: OwnerRecord, tenant: str) -> str | None:
        """The route that it names, or else one with the same address, as after a change of name."""
        rules = self._settings.all_tenants[tenant]
        for name in (record.route, *self._identities):
            if self._identities.get(name) == record.identity and rules.may_use(name):
                return name
        return None

    def _moved(self, plan: Plan, holders: list[str]) -> Plan:
        lane, stores = plan.lane, {self._stores[holder] for holder in holders}
        if stores <= {self._stores[lane.route]}:
            return plan
        if len(stores) > 1:
            names = " and ".join(holders)
            raise Refusal("invalid_request", f"The request names what is on the routes {names}")
        holder, route = holders[0], self._settings.routes[holders[0]]
        if route.dialect == plan.target.dialect.name:
            # A fallback may have made the id, under its own name for the model.
            unbound = replace(plan, stateful=False, changes_state=False)
            steps = [] if plan.passes_through else routing.chain(self._settings, unbound)
            models = [step.model for step in steps if step.route == holder]
            names_none = plan.passes_through and lane.model in (NO_MODEL, UNNAMED, BATCH)
            if names_none or (matches(lane.model, route.models) and not plan.embeds):
                models.append(lane.model)
            if models:
                return replace(plan, lane=lane._replace(route=holder, model=models[0]))
        why = f"The request names what is on the route {holder}, which does not serve its model"
        raise Refusal("invalid_request", why)
