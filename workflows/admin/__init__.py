"""An operator's tasks: checks, explanations, dead letters and purges."""
