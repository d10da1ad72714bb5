"""Checking an answer against the shape that its request asked for."""
