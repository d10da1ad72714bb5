"""`make bench`. Each module's `run` returns rows of figures, measured side by side."""
