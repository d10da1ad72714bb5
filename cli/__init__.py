"""The `carpool` command. It parses flags, calls `workflows`, and prints what comes back."""
