"""Whose work must not start: what an operator has cancelled, and what came by a removed key."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product

from ....schemas.errors import Fault, fault
from ....schemas.planning.plan import ResolvedOptions
from ....schemas.settings.models import Settings
from ....schemas.stored.control import Cancel, Cluster

_CANCELLED = fault("cancelled", "An operator cancelled this request before it had started")
_KEY_REMOVED = fault("cancelled", "The API key that sent this request has been removed")


class Stops:
    def __init__(self) -> None:
        self.any = False
        self._cancels: Mapping[tuple[str | None, ...], Cancel] = {}
        self._latest_at = 0.0
        self._removed_keys: set[tuple[str, str]] = set()

    def update(self, cluster: Cluster, settings: Settings) -> None:
        """A producer may name any key, so only one that a worker once had counts as removed."""
        self._cancels = dict(cluster.cancels)
        self._latest_at = max((each.at for each in cluster.cancels.values()), default=0)
        self._removed_keys = {
            (name, key)
            for name, tenant in settings.all_tenants.items()
            for key in cluster.key_names.get(name, set[str]()) - tenant.key_sources.keys()
        }
        self.any = bool(self._cancels or self._removed_keys)

    def reason(self, resolved: ResolvedOptions, *, caller: str, sent_at: float) -> Fault | None:
        """Why this request must not start, if it must not."""
        tenant, key = resolved.tenant, resolved.options.key_name
        if (tenant, key) in self._removed_keys:
            return _KEY_REMOVED
        if sent_at <= self._latest_at:
            for whose in product((tenant, None), (key, None), (caller, None)):
                if (cancel := self._cancels.get(whose)) and sent_at <= cancel.at:
                    return _CANCELLED
        return None
