"""The `carpool` command, the demo and its simulated provider."""
