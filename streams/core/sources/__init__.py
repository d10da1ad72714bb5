"""The events of webhooks and pipelines: redeliveries, bursts, and handing over results."""
