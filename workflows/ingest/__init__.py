"""Whole files through Carpool, with `run_job`. Lists and data frames have their own functions."""

from .batch import BatchJob
from .embed import EmbedJob
from .estimate import Estimate, estimate_job
from .in_memory import RowsFailed, embed_texts, map_rows
from .job import FailedRow, Progress, Summary
from .prompting import MapJob
from .run import run_job

__all__ = [
    "BatchJob",
    "EmbedJob",
    "Estimate",
    "FailedRow",
    "MapJob",
    "Progress",
    "RowsFailed",
    "Summary",
    "embed_texts",
    "estimate_job",
    "map_rows",
    "run_job",
]
