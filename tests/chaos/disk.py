"""A disk in a file, which can be made full, for the brokers and the workers' indexes."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

_SHARE_OF_FREE_SPACE = 0.8


class Disk:
    def __init__(self, folder):
        self.folder, self._filler = folder, folder / "filler"
        self.mounted = False

    def fill(self):
        """Most of the room is only reserved, which takes none in the file."""
        with suppress(OSError), self._filler.open("ab", buffering=0) as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(self.folder).free - 2**25)
            while filler.write(bytes(2**20)):
                pass

    def make_room(self):
        self._filler.unlink()


def _mount(image, folder):
    with image.open("wb") as file:
        file.truncate(int(_SHARE_OF_FREE_SPACE * shutil.disk_usage(folder).free))
    try:
        for command in (
            ("mkfs.ext4", "-m0", image),
            ("mount", "-o", "loop,discard", image, folder),
        ):
            subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        image.unlink()
        return False
    return True


@contextmanager
def disk_at(folder, may_fill):
    """An ordinary folder, unless it is to be filled and this user may mount a disk.

    What the disk held stays in `<folder>.img`, which `mount -o loop` opens again.
    """
    folder.mkdir()
    disk = Disk(folder)
    disk.mounted = may_fill and _mount(folder.with_suffix(".img"), folder)
    try:
        yield disk
    finally:
        if disk.mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)
