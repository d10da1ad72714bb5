"""The worker's decisions. It does no I/O and reads no clock: `now` is an argument."""
