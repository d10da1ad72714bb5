"""What the commands do, as functions that a program can import. Nothing here prints."""
