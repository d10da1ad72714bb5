"""Paying less for calls that differ: cached prefixes, and half-price tiers. Begin at desk.py."""
