"""Whole files through Carpool: `await run_job(EmbedJob(...), ...)`, or a `BatchJob`."""

from .batch import BatchJob
from .embed import EmbedJob
from .job import Progress, Summary
from .run import run_job

__all__ = ["BatchJob", "EmbedJob", "Progress", "Summary", "run_job"]
