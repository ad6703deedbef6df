"""The tests' end of workload.py. It needs nothing of gpuslice, so it runs on any GPU machine."""

import ast
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

OUT_OF_MEMORY = -2


class Process:
    def __init__(self, environment, prefix=()):
        self.popen = subprocess.Popen(
            [*prefix, sys.executable, Path(__file__).with_name("workload.py")],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            bufsize=1,
        )

    def put_first(self):
        """A tenant that waits for a CPU behind other tests does not launch when it means to."""
        for thread in Path(f"/proc/{self.popen.pid}/task").iterdir():  # the limiter has one
            with suppress(PermissionError, ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, int(thread.name), -15)

    def send(self, expression):
        print(expression, file=self.popen.stdin)

    def receive(self):
        line = self.popen.stdout.readline()
        assert line, self.popen.stderr.read()
        return ast.literal_eval(line)

    def __call__(self, expression):
        self.send(expression)
        return self.receive()

    def kill(self):
        """Returns what it wrote to stderr."""
        was_alive = self.popen.poll() is None
        self.popen.kill()
        return self.popen.communicate()[1] if was_alive else "(it had ended)"
