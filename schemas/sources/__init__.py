"""From the events of webhooks and pipelines to requests, and from answers to output records."""
