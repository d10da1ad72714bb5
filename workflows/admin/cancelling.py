"""Ending work that has not started."""

from __future__ import annotations

import time
from pathlib import Path

from ...schemas.settings.environment import SetupError
from ...schemas.settings.models import Settings
from ...schemas.stored.control import Cancel, Cluster
from .announcing import announcing


async def cancel(
    settings: Settings, data_dir: Path, *, tenant: str | None, key: str | None, caller: str | None
) -> Cancel:
    """Cancel what has been sent so far, and matches all that is given. Raises SetupError.

    On return Kafka has the order. Each worker follows it when it reads it, or when it next starts.
    """
    if not (tenant or key or caller) or "" in (tenant, key, caller):
        raise SetupError("Say whose work to cancel: --tenant, --key or --caller.")
    async with announcing(settings, data_dir) as control:
        control.check_tenant(tenant)
        if key:
            tenant = _tenant_of(key, tenant, control.cluster)
        message = Cancel(at=time.time(), tenant=tenant, key=key, caller=caller)
        await control.announce(message)
    return message


def _tenant_of(key: str, given: str | None, cluster: Cluster) -> str:
    """Keys of several tenants may have one name, such as `default`."""
    owners = [name for name, keys in cluster.key_names.items() if key in keys]
    owners = [name for name in owners if given in (None, name)]
    if not owners:
        # What was given is not repeated, since it may be the secret itself.
        whose = f"The tenant {given} has no key" if given else "No tenant has a key"
        raise SetupError(f"{whose} of that name. --key takes a key's name, not its secret.")
    if len(owners) > 1:
        raise SetupError(f"{len(owners)} tenants have a key named {key!r}. Add --tenant.")
    return owners[0]
