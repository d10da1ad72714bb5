"""Whole files through Carpool: `embed` and `batch`."""
