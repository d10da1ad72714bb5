"""From a request to its plan: route, fingerprint, sharing and splitting."""
