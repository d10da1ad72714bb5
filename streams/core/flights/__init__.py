"""Flights: who waits for which answer, and how that answer is got."""
