"""Surviving crashes and moves: checkpoints, and taking partitions over."""
