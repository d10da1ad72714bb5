"""Talking to a provider: HTTP, one attempt, and what its answer means."""
