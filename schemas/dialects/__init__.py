"""The providers' APIs. `base.py` says what a dialect must know, and `table.py` lists them."""

from .table import DEFAULT_DIALECT, DIALECTS, resolve

__all__ = ["DEFAULT_DIALECT", "DIALECTS", "resolve"]
