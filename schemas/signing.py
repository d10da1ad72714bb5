"""Standard Webhooks secrets, which verify deliveries and sign callbacks."""

from __future__ import annotations

from base64 import b64decode
from contextlib import suppress

from .environment import SetupError, secret


def standard_key(variable: str, setting: str) -> bytes:
    with suppress(ValueError):
        # Secrets are often handed out without their padding, and too much does no harm.
        if key := b64decode(secret(variable, setting).removeprefix("whsec_") + "=="):
            return key
    raise SetupError(f"{setting}: {variable} must hold base64, with or without whsec_ before it")
