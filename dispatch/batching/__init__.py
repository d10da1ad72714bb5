"""Many embedding inputs in one provider call."""
