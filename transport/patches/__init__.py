"""Everything that relies on aiokafka's private parts.

`tests/transport/patches/test_private_names.py` lists those names, and fails if one moves.
"""
