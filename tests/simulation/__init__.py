"""The real core on a simulated clock, log and provider.

It cannot show what Faust, Kafka's client or the dispatcher do. `tests.chaos` runs those.
"""
