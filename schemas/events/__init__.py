"""What travels on Kafka: the public events, their bytes, records and topic names."""
