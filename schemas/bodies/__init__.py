"""Request and answer bodies as bytes: parsing, the fingerprint, and streams."""
