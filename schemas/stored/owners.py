"""The records on `owners`: who made each id that a provider has given out, and on which route."""

from __future__ import annotations

from hashlib import sha256
from typing import Literal

import msgspec

from ..settings.fields import DAY_S

# How long an id is remembered if its provider forgets it too. None is known to take over 55 days.
REMEMBERED_S = 60 * DAY_S


class OwnerRecord(msgspec.Struct, omit_defaults=True, frozen=True, gc=False, kw_only=True):
    """Its key is `owner_key`. Some servers repeat their ids, so each tenant has its own record."""

    v: Literal[1]
    route: str
    identity: str  # The digest of the route's address, which may be pointed elsewhere later.
    until: float | None = None  # Absent: for as long as the id is not deleted.


def owner_key(tenant: str, id: str) -> bytes:
    """A hash, since some ids are as good as a key to what they name."""
    named = f"{tenant} {id}".encode(errors="surrogatepass")  # A tenant's name has no space.
    return sha256(named).hexdigest()[:32].encode()


write_owner = msgspec.json.Encoder().encode
read_owner = msgspec.json.Decoder(OwnerRecord).decode
