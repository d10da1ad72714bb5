"""Standard Webhooks secrets, which verify deliveries and sign callbacks."""

from __future__ import annotations

from base64 import b64decode
from contextlib import suppress

from .environment import SetupError, secret


def standard_key(variable: str, setting: str) -> bytes:
    with suppress(ValueError):
        # Secrets are often handed out without their padding.
        text = "".join(secret(variable, setting).removeprefix("whsec_").split()).rstrip("=")
        if key := b64decode(text + "=" * (-len(text) % 4), validate=True):
            return key
    raise SetupError(f"{setting}: {variable} must hold base64, with or without whsec_ before it")
