"""Several users of one machine. Becoming them needs root."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gpuslice.files.descriptors import opened
from tests.conftest import CHECKOUT, GPUSLICE, assert_one_clear_error, gpuslice
from tests.local.conftest import TENANT, ask, python

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="becoming other users needs root")

ALICE, BOB, CAROL = 60001, 60002, 60003
HOSTILE = "=1+1\x1b]0;x\x07<b>\n"


class Server:
    """A machine with default settings: its /var/tmp, /dev/shm and /etc are the test's."""

    def __init__(self, machine, folder):
        self.machine, self.folder = machine, folder
        folder.chmod(0o755)
        for name, mode in (
            ("tmp", 0o1777),
            ("shm", 0o1777),
            ("etc", 0o755),
            ("etc/gpuslice", 0o755),
        ):
            (folder / name).mkdir()
            (folder / name).chmod(mode)
        Path(shutil.copy(machine.file, folder)).chmod(0o644)

    def spawn(self, user, *command, mounts=()):
        places = {"/var/tmp": "tmp", "/dev/shm": "shm", "/etc": "etc"}
        mounts = [*(f"{at}={self.folder / name}" for at, name in places.items()), *mounts]
        apart = [sys.executable, Path(__file__).with_name("apart.py"), str(user), *mounts, "--"]
        environment = {"PATH": os.defpath, "PYTHONPATH": str(CHECKOUT / "src")}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [*apart, *command], cwd=self.folder, env=environment, text=True, bufsize=1, **pipes
        )
        self.machine.started.append(process)
        return process

    def start(self, user, name, *words, **options):
        return self.spawn(user, *GPUSLICE, name, "--simulate", "machine.yaml", *words, **options)

    def finish(self, user, name, *words, **options):
        process = self.start(user, name, *words, **options)
        output = process.stdout.read(), process.stderr.read()
        return subprocess.CompletedProcess(words, process.wait(), *output)

    def waiting(self, user, *words):
        waiter = self.start(user, "run", "--wait", *words)
        waiter.line = waiter.stderr.readline()
        assert waiter.line.startswith("gpuslice: waiting"), waiter.line
        return waiter

    def jobs(self, user):
        return json.loads(self.finish(user, "jobs", "-o", "json").stdout)["jobs"]


@pytest.fixture
def server(machine):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:  # keepers may still write
        yield Server(machine, Path(name))
        machine.stop()


def test_users_take_turns_and_see_each_others_jobs_but_not_their_arguments(server):
    holder = server.start(ALICE, "run", "--name", HOSTILE, "--", *TENANT, "secret")
    ask(holder)
    order = server.folder / "order"
    order.touch()
    order.chmod(0o666)
    waiters = [
        server.waiting(user, "--", "sh", "-c", f"echo {word} >> order", "secret")
        for user, word in ((ALICE, "a1"), (ALICE, "a2"), (BOB, "b1"), (BOB, "b2"), (CAROL, "c1"))
    ]
    running = server.jobs(BOB)[0]
    assert (running["name"], running["user"], running["command"]) == (HOSTILE, str(ALICE), None)
    assert_one_clear_error(server.finish(BOB, "cancel", running["id"]), f"belongs to {ALICE}")
    shown = [server.finish(CAROL, "top").stdout]
    assert ask(holder, 100)["allowed"]

    assert server.finish(ALICE, "cancel", running["id"]).returncode == 0
    assert [each.wait() for each in (holder, *waiters)] == [143, 0, 0, 0, 0, 0]
    assert order.read_text().split() == ["b1", "c1", "a1", "b2", "a2"]

    listing = server.finish(CAROL, "jobs").stdout
    assert (listing.count("secret"), listing.count("echo c1")) == (1, 1)
    sheet = server.finish(CAROL, "report", "--by", "name", "-o", "csv").stdout
    assert "\"'=1+1" in sheet
    for text in (*shown, listing, sheet):
        assert "\\x1b]0;x\\x07<b>\\n" in text
        assert "\x1b" not in text
    readable = server.spawn(BOB, "grep", "-rhaso", "echo [abc][12]", "/var/tmp")
    assert readable.stdout.read() == "echo b1\necho b2\n"


def test_the_state_folders_owner_can_take_neither_anothers_room_nor_their_limits(server):
    assert server.finish(ALICE, "run", "true").returncode == 0  # and so she owns the folder
    job = server.start(
        BOB, "run", "--memory", "3Gi", "sh", "-c", 'echo; read _; exec "$@"', "-", *TENANT
    )
    job.stdout.readline()
    tidy = "cd /var/tmp; rm -rf gpuslice-run-*; cd gpuslice/sim*; mv gpuslice-run-* moved"
    assert server.spawn(ALICE, "sh", "-c", tidy).wait() == 0
    assert_one_clear_error(server.finish(ALICE, "run", "--memory", "2Gi", "true"), status=75)
    print(file=job.stdin)
    assert ask(job, 2000)["allowed"]
    job.terminate()
    job.wait()
    assert not list(server.folder.glob("tmp/gpuslice-run-*"))


def test_another_users_broken_record_and_locks_stop_nobody(server):
    job = server.start(ALICE, "run", "--memory", "3Gi", *TENANT)
    ask(job)
    (folder,) = server.folder.glob("tmp/gpuslice/sim*/gpuslice-run-*")
    (folder / "run.json").write_text("{")
    with opened(folder.parent, os.O_RDONLY) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as a `run` that was stopped while it booked
        runs = [server.start(BOB, "run", "--memory", size, "true") for size in ("2Gi", "600Mi")]
        assert [each.wait() for each in runs] == [75, 0]


@pytest.mark.long
def test_forged_waiters_are_their_forgers_and_do_not_keep_the_card_idle(server):
    holder = server.start(BOB, "run", *TENANT)
    ask(holder)
    forge = """if True:
        import fcntl, glob, json, os
        (real,) = glob.glob("/var/tmp/gpuslice/sim*/gpuslice-run-*")
        record = json.load(open(f"{real}/run.json")) | {"grants": [], "turn": -1, "user": 60002}
        os.umask(0)
        for digit in "0123456789":
            os.mkdir(folder := real[:-16] + digit * 16, 0o755)
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
            with open(f"{folder}/run.json", "w") as file: json.dump(record, file)
        print(flush=True); input()
    """
    server.spawn(ALICE, *python(forge)).stdout.readline()
    waiter = server.waiting(BOB, "true")
    users = [each["user"] for each in server.jobs(CAROL) if each["status"] == "waiting"]
    assert (users.count(str(ALICE)), users.count(str(BOB))) == (10, 1)
    holder.terminate()
    assert waiter.wait(100) == 0


def test_a_service_with_a_private_tmp_gets_only_the_room_that_is_left(server):
    job = server.start(ALICE, "run", "--memory", "3Gi", *TENANT)
    ask(job)
    private = {"mounts": ["/var/tmp=tmpfs"]}
    assert_one_clear_error(server.finish(BOB, "run", "true", **private), "3072 MiB", status=75)
    service = server.start(BOB, "run", "--memory", "1Gi", *TENANT, **private)
    ask(service)
    waiter = server.waiting(CAROL, "true")
    job.terminate()
    job.wait()
    assert server.jobs(CAROL)[0]["status"] == "waiting"
    service.terminate()
    assert waiter.wait() == 0


def test_a_container_with_its_own_device_nodes_is_refused_until_a_folder_is_named(server):
    def run_with(make_node, *variables):
        script = f'{make_node}; exec "$@"'
        inside = ["env", "-u", "GPUSLICE_STATE_DIR", "GPUSLICE_DEVFS=/mnt", *variables]
        words = ["--", *inside, "sh", "-c", script, "-", *GPUSLICE, "run", "true"]
        process = server.spawn(0, *GPUSLICE, "simulate", "machine.yaml", *words, mounts=own)
        return process.stderr.read(), process.wait()

    own, copy = ["/mnt=tmpfs"], "mknod /mnt/nvidiactl c 1 3"  # the null device's numbers
    message, status = run_with(copy)
    assert (status, "this container's own copy" in message) == (2, True), message
    assert run_with(copy, "GPUSLICE_STATE_DIR=/var/tmp/named") == ("", 0)


def test_roots_caps_hold_each_user_and_anothers_file_is_refused(server):
    caps = server.folder / "etc/gpuslice/caps.toml"
    caps.write_text(f'[default]\nmemory = "2Gi"\n[users.{BOB}]\njobs = 1\ntime = "1h"\n')
    caps.chmod(0o644)
    assert_one_clear_error(server.finish(ALICE, "run", "--wait", "true"), "2048 MiB", status=75)
    job = server.start(BOB, "run", "--memory", "1Gi", *TENANT)
    ask(job)
    waiter = server.waiting(BOB, "--memory", "1Gi", "true")
    assert "may book 2048 MiB and 1 job at once" in waiter.line
    assert server.jobs(BOB)[0]["time_limit_seconds"] == 3600
    job.terminate()
    assert waiter.wait() == 0
    os.chown(caps, ALICE, -1)
    assert_one_clear_error(server.finish(ALICE, "run", "true"), "is not trusted")


@pytest.mark.parametrize("shared", [False, True])
def test_the_dashboard_shows_its_owners_view_only_to_its_owner(server, shared):
    ask(server.start(ALICE, "run", "sh", "-c", '"$@" # secret', "-", *TENANT))
    page = server.start(ALICE, "dashboard", "--address=127.0.0.1:0", *["--all-users"] * shared)
    port = int(page.stdout.readline().strip("/\n").rpartition(":")[2])
    code = (
        f"import socket; s = socket.create_connection(('127.0.0.1', {port}));"
        "s.send(b'GET /view HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n'); print(s.makefile().read())"
    )
    own, others = (server.spawn(user, *python(code)).stdout.read() for user in (ALICE, BOB))
    assert (own.split()[1], "secret" in own) == ("200", not shared)
    assert (others.split()[1], "secret" in others) == ("200" if shared else "403", False)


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
