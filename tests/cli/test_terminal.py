import json
import os
import signal
import subprocess
import sys

SIZE = 2**22
PRINT = f"from carpool.cli.output.terminal import print_json; print_json(['x' * {SIZE}])"


def test_a_write_that_is_interrupted_loses_nothing():
    command = sys.executable, "-u", "-c", PRINT
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as child:
        first = child.stdout.read(1)  # It is now inside a write that the pipe cannot hold.
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        child.send_signal(signal.SIGCONT)
        assert len(json.loads(first + child.stdout.read())) == SIZE
