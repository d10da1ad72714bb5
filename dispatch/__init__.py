"""Provider calls: errors, retries, pacing, batching, fallback and validation. No Kafka."""
