"""Reading the audit, and recording and replaying requests."""
