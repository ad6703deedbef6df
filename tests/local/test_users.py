"""Several users of one machine. Becoming them needs root."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import gpuslice as package
from tests.conftest import GPUSLICE, assert_one_clear_error, gpuslice
from tests.local.conftest import TENANT, ask

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="becoming other users needs root")

# The interpreter may live where only root can read, so all is imported before the user changes.
AS_USER = """
import encodings.utf_8_sig, os, sys
import gpuslice.local.run, gpuslice.offline.cluster, gpuslice.simulator.machine
from gpuslice.cli.app import app, main
try: app(["run", "--memory", "0", "true"])
except gpuslice.core.model.errors.InputError: pass
from gpuslice.limiter import preload
preloaded = preload.preloading(gpuslice.limiter.files.library(), {})
preload.preloading = lambda library, environment: {**environment, **preloaded}
user = int(sys.argv.pop(1))
os.setgroups([]); os.setgid(user); os.setuid(user); os.umask(0o077)
main()
"""


@pytest.fixture
def run_as(machine):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o1777)
        shutil.copytree(Path(package.__file__).parent, folder / "gpuslice")
        shutil.copy(machine.file, folder)
        environment = {
            "PATH": os.defpath,
            "PYTHONPATH": name,
            "GPUSLICE_STATE_DIR": f"{name}/state",
        }

        def start(user, memory, script):
            run = [
                "run",
                "--simulate",
                machine.file.name,
                "--memory",
                memory,
                "--",
                "sh",
                "-c",
                script,
            ]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            command = [sys.executable, "-c", AS_USER, str(user), *run]
            machine.started.append(
                subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)
            )
            return machine.started[-1]

        yield start


def test_users_see_but_cannot_remove_each_others_bookings(run_as):
    first = run_as(60001, "3Gi", "echo $PPID $$; exec cat")
    pids = [first.pid, *map(int, first.stdout.readline().split())]
    assert run_as(60002, "1Gi", "rm -rf state/*/gpuslice-run-* 2>/dev/null").wait() == 1
    assert run_as(60002, "2Gi", "true").wait() == 75
    for pid in pids:
        os.kill(pid, 9)
    first.stdout.read()
    assert run_as(60002, "4Gi", "true").wait() == 0


def test_a_program_that_would_drop_the_preload_is_refused(machine):
    program = Path(shutil.copy("/bin/true", machine.folder))
    os.chown(program, 60001, -1)
    program.chmod(0o4755)
    script = machine.folder / "script"
    script.write_text(f"#!{program}\n")
    script.chmod(0o755)
    for each in (program, script):
        assert_one_clear_error(gpuslice(*machine.arguments("", each)), "ignores LD_PRELOAD")


def test_a_tenant_in_another_pid_namespace_counts_once(machine):
    ask(machine.start("--memory 2000Mi", *TENANT), 1586)
    apart = ["unshare", "--pid", "--fork", "--mount-proc", *GPUSLICE]
    runs = [[*apart, *machine.arguments(f"--memory {mib}Mi", "true")] for mib in (2096, 2097)]
    assert [subprocess.run(run, check=False).returncode for run in runs] == [0, 75]
