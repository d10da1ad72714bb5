"""Real processes under faults: `python -m tests.chaos`, and `.soak` and `.overload` beside it."""
