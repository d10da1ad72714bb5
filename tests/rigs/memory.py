"""How much memory a part that runs in a process of its own has used."""

import re
import sys
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def peak_mb(part):
    status = Path(f"/proc/{part.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024
