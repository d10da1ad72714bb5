"""The Kafka caller that users, the gateway and the CLI share."""

from ..schemas.events.public import Reply
from .api import AsyncClient
from .blocking import Client
from .errors import (
    Cancelled,
    CarpoolError,
    Expired,
    InvalidRequest,
    ProviderError,
    Shed,
    Unavailable,
)

__all__ = [
    "AsyncClient",
    "Cancelled",
    "CarpoolError",
    "Client",
    "Expired",
    "InvalidRequest",
    "ProviderError",
    "Reply",
    "Shed",
    "Unavailable",
]
