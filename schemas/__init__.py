"""Events, settings, API dialects, sharing rules and the fingerprint. Pure: no network."""
