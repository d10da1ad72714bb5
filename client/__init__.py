"""The Kafka caller that users, the gateway and the CLI share."""
