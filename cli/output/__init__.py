"""Tables, progress and JSON for the commands to print."""
