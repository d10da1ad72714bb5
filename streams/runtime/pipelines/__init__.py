"""Pipelines: a feeder for each source topic, and a writer for each output topic."""

from .pipelines import Pipelines

__all__ = ["Pipelines"]
