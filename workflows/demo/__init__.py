"""The demo's traffic, sent without and with Carpool."""
