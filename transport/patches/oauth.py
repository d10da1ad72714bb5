"""Making a refused token an error.

A broker refuses an OAUTHBEARER token with a challenge, and gives its verdict once the client has
acknowledged that (RFC 7628). aiokafka takes the challenge for success, and finds no brokers.
"""

from __future__ import annotations

from typing import Any

from aiokafka import conn

_conn: Any = conn
_step = _conn.OAuthAuthenticator.step


async def _step_to_the_verdict(self: Any, payload: bytes | None) -> Any:
    return (b"\x01", True) if payload else await _step(self, payload)


def install() -> None:
    """For the whole process. Doing so again changes nothing."""
    _conn.OAuthAuthenticator.step = _step_to_the_verdict
