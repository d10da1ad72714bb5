"""A page that shows the whole cluster."""

from .page import Dashboard

__all__ = ["Dashboard"]
