"""A disk in memory that can be made full, for the brokers and the workers' indexes."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

_ROOMY = "50%"


class Disk:
    def __init__(self, folder):
        self.folder, self._filler = folder, folder / "filler"
        self.mounted = False

    def fill(self):
        self._resize(shutil.disk_usage(self.folder).used + 2**25)
        with suppress(OSError), self._filler.open("ab", buffering=0) as filler:
            while filler.write(bytes(2**20)):
                pass

    def make_room(self):
        self._resize(_ROOMY)
        self._filler.unlink()

    def _resize(self, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", self.folder], check=True)


@contextmanager
def disk_at(folder, may_fill):
    """An ordinary folder, unless it is to be filled and this user may mount a disk."""
    folder.mkdir()
    disk, command = Disk(folder), ["mount", "-t", "tmpfs", "-o", f"size={_ROOMY}", "tmpfs", folder]
    disk.mounted = may_fill and not subprocess.run(command, capture_output=True).returncode
    try:
        yield disk
    finally:
        if disk.mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)
