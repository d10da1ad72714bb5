"""Kafka's plumbing: connections, reading, writing, topics and the embedded broker."""
