"""Standard Webhooks secrets, which verify deliveries and sign callbacks."""

from __future__ import annotations

from base64 import b64decode
from contextlib import suppress

from .environment import Secret, SetupError


def standard_key(secret: Secret) -> bytes:
    with suppress(ValueError):
        # Secrets are often handed out without their padding.
        text = "".join(secret.read().removeprefix("whsec_").split()).rstrip("=")
        if key := b64decode(text + "=" * (-len(text) % 4), validate=True):
            return key
    raise SetupError(
        f"{secret.setting}: {secret.source} must hold base64, with or without whsec_ before it"
    )
