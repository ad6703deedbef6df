import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from gpuslice.views import demo
from tests.conftest import GPUSLICE, gpuslice

TENANT = [sys.executable, "-S", str(Path(demo.__file__).with_name("tenant.py"))]


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "machine.yaml"
        self.started = []
        self.has(4096)

    def has(self, *sizes):
        cards = [
            {"model": "Tesla T4", "memory": size and f"{size}Mi", "numa": at}
            for at, size in enumerate(sizes)
        ]
        self.file.write_text(json.dumps({"nodes": [{"name": "m", "cards": cards}]}))

    def arguments(self, flags, *command):
        return ["run", "--simulate", self.file, *flags.split(), "--", *command]

    def start(self, flags, *command, **options):
        return self.spawn(*self.arguments(flags, *command), **options)

    def spawn(self, *arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.started.append(
            subprocess.Popen([*GPUSLICE, *arguments], text=True, bufsize=1, **pipes, **options)
        )
        return self.started[-1]

    def waiting(self, flags, *command):
        waiter = self.start(f"{flags} --wait", *(command or ["true"]), process_group=0)
        assert waiter.stderr.readline().startswith("gpuslice: waiting")
        return waiter

    def command(self, name, *arguments):
        return gpuslice(name, "--simulate", self.file, *arguments)

    def jobs(self):
        return json.loads(self.command("jobs", "-o", "json").stdout)["jobs"]

    def has_room(self, memory):
        status = self.start(f"--memory {memory}", "true").wait()
        assert status in (0, 75)
        return status == 0

    def stop(self):
        for process in self.started:
            process.terminate()
            process.stdin.close()
            process.wait()


def python(code):
    return sys.executable, "-S", "-c", code


def titled(start):
    """The processes of gpuslice whose command line starts so."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(path.parent.name)] if path.read_bytes().startswith(start.encode()) else []
    return found


def ask(tenant, mib=0):
    print(mib, file=tenant.stdin)
    return json.loads(tenant.stdout.readline() or tenant.stderr.read())


@pytest.fixture
def machine(tmp_path):
    made = Machine(tmp_path)
    yield made
    made.stop()
