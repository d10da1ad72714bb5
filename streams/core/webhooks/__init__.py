"""Webhook deliveries: redeliveries, bursts, results and callbacks."""
