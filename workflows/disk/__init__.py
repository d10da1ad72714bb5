"""What the data folder holds, and how finished history leaves it."""
