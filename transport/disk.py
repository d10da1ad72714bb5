"""Telling whether a failure came from a full disk, and from which."""

from __future__ import annotations

import errno
import os
import tempfile
from pathlib import Path

# With less room than this, whatever just failed would fail again at once.
_ROOM_BYTES = 4 << 20


def full_disk(folder: Path) -> str | None:
    """A message that names the disk, if `folder` has no room. Ask after a failure: it writes."""
    folder = folder.resolve()
    places = [each for each in (folder, *folder.parents) if os.path.isdir(each)]
    try:
        # Only a write shows a spent quota or a lack of inodes. Zeros might be compressed away.
        with tempfile.TemporaryFile(dir=places[0]) as probe:
            probe.write(os.urandom(_ROOM_BYTES))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            disk = next(filter(os.path.ismount, places))
            return f"The disk at {disk}, which holds {folder}, is full. Free some space on it."
    return None
