"""The only package that imports Faust, which runs the group, the table and its recovery.

Faust's fetching is left out. It costs more per event than all of Carpool's own work, it commits
past unfinished records, and it can skip records when a recovery races with a fetch. So Faust's
consumer only keeps this worker's place in the group, and every record comes through a `Reader`.

`tests/transport/patches/test_private_names.py` lists the private names that this relies on.
"""

from .group import Group, Member

__all__ = ["Group", "Member"]
