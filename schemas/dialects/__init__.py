"""The providers' APIs. `base.py` says what a dialect must know, and `table.py` lists them."""

from .table import DIALECTS, resolve

__all__ = ["DIALECTS", "resolve"]
