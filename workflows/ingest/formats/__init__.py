"""Reading and writing the files that people bring, a block of rows at a time."""
