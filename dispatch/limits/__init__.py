"""When a call may start: quotas, pacing and fair queues."""
