"""What an operator can set, and the part of it that workers publish."""
