"""Webhook deliveries, turned into requests."""

from .endpoint import Webhooks

__all__ = ["Webhooks"]
