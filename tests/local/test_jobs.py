"""A job's life: its listing, its survivors, its end and its history."""

import fcntl
import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpuslice.files.descriptors import opened
from gpuslice.hardware.saved.smi import made_up_uuid
from gpuslice.limiter.files import library
from gpuslice.limiter.usage import MOST_BYTES
from gpuslice.local.job.linux import status_fields
from testbed.host import wait_for
from tests.conftest import GPUSLICE, assert_one_clear_error, gpuslice
from tests.local.conftest import TENANT, ask, python, titled

LEAVE_BEHIND = "import subprocess, sys; subprocess.Popen(sys.argv[1:], start_new_session=True)"


def test_a_job_is_listed_while_it_waits_runs_and_has_finished(machine):
    job = machine.start("--memory 25% --name first", "sh", "-c", '"$@"; exit 3', "-", *TENANT)
    pid = ask(job, 200)["pid"]
    waiter = machine.waiting("", "echo", "two words")
    running, waiting = machine.jobs()
    facts = "status", "name", "user", "cards", "memory_mib", "peak_mib"
    expected = ["running", "first", getpass.getuser(), [0], 1024, 614]
    assert [running[key] for key in facts] == expected
    assert (len(running["pids"]), pid in running["pids"]) == (2, True)
    assert (waiting["position"], waiting["command"]) == (1, "echo 'two words'")
    assert waiting["reason"].startswith("It wants 1 whole card.")

    assert machine.command("cancel", waiting["id"]).returncode == 0
    assert (waiter.wait(), waiter.stdout.read()) == (143, "")
    (progress,) = machine.folder.glob("state/*/gpuslice-run-*/progress.json")
    wait_for(lambda: "used_seconds" in progress.read_text(), "the keeper to measure the job")
    job.stdin.close()
    assert job.wait() == 3
    ended, left = machine.jobs()
    assert (ended["id"], ended["exit_status"], ended["peak_mib"]) == (running["id"], 3, 614)
    assert (left["outcome"], left["started"], left["card_seconds"]) == ("cancelled", None, 0)
    assert ended["seconds"] <= ended["card_seconds"] * 4 + 0.01 <= ended["seconds"] + 1.02

    (row,) = json.loads(machine.command("report", "-o", "json").stdout)["rows"]
    assert row["booked_card_hours"] == pytest.approx(ended["card_seconds"] / 3600, abs=2e-6)
    assert 0 < row["used_card_hours"] < row["booked_card_hours"]


def test_cancel_asks_each_process_once_and_then_kills_those_that_stay(machine):
    stubborn = (
        "import os, signal as s, time; s.signal(s.SIGTERM, lambda *_: os.write(1, b'asked\\n'));"
        "print(os.getpid(), flush=True); time.sleep(999)"
    )
    script = '"$@"; exec sleep 999'
    job = machine.start(
        "--name x", "sh", "-c", script, "-", *python(LEAVE_BEHIND), *python(stubborn)
    )
    orphan = int(job.stdout.readline())
    patient = machine.spawn("cancel", "--simulate", machine.file, "--grace", "3600", "x")
    assert job.stdout.readline() == "asked\n"
    assert machine.command("cancel", "--grace", "0", "x").returncode == 0
    assert (job.wait(), patient.wait(), job.stdout.read()) == (143, 0, "")
    assert not Path(f"/proc/{orphan}").exists()
    assert_one_clear_error(machine.command("cancel", "x"), "x has finished already", status=0)
    assert_one_clear_error(machine.command("cancel", "y"), "there is no job")


def test_a_job_whose_keeper_was_killed_can_still_be_cancelled(machine):
    job = machine.start("--name x", "sh", "-c", "echo $PPID; exec sleep 999")
    os.kill(int(job.stdout.readline()), signal.SIGKILL)
    assert machine.command("cancel", "x").returncode == 0
    assert job.wait() == 143
    assert [each["outcome"] for each in machine.jobs()] == ["lost"]


def test_a_process_whose_first_thread_has_ended_is_cancelled(machine):
    code = (
        "import ctypes, os, threading; threading.Thread(target=os.read, args=(0, 1)).start()\n"
        "print(os.getpid(), flush=True); ctypes.CDLL(None).pthread_exit(0)"
    )
    job = machine.start("--name x", *python(code))
    pid = int(job.stdout.readline())
    wait_for(lambda: status_fields(pid)[0] == b"Z", "its first thread to end")
    assert machine.command("cancel", "x").returncode == 0
    assert job.wait() == 143


def test_a_job_needs_no_more_disk_to_count_its_memory(machine):
    script = 'stat -c "%b %B" "${GPUSLICE_LIMITS%limits}usage"'
    blocks, size = map(int, machine.start("", "sh", "-c", script).stdout.read().split())
    assert blocks * size >= MOST_BYTES


def test_without_its_state_folder_a_waiter_ends_and_later_jobs_run(machine):
    ask(machine.start("", *TENANT))
    waiter = machine.waiting("")
    (machine.folder / "state").rename(machine.folder / "gone")
    assert waiter.wait() == 75
    assert machine.start("", "true").wait() == 0


def test_a_time_limit_ends_the_job(machine):
    done = gpuslice(*machine.arguments("--time 1s", "sleep", "999"))
    assert_one_clear_error(done, "has reached its time limit", status=143)
    assert [each["outcome"] for each in machine.jobs()] == ["timed-out"]


def test_a_survivor_keeps_the_booking_while_it_is_on_the_card(machine):
    go = machine.folder / "go"
    os.mkfifo(go)
    script = f'"$@"; read _ < {go}'
    job = machine.start("--memory 3Gi", "sh", "-c", script, "-", *python(LEAVE_BEHIND), *TENANT)
    survivor = ask(job, 100)["pid"]
    go.write_text("\n")
    assert job.wait() == 0
    assert [(each["status"], each["pids"]) for each in machine.jobs()] == [("running", [survivor])]
    waiter = machine.waiting("--memory 2Gi")
    assert ask(job, 100)["allowed"]
    os.kill(survivor, signal.SIGKILL)
    assert waiter.wait() == 0


def test_a_survivor_that_had_only_looked_at_the_card_is_refused_it(machine):
    go = machine.folder / "go"
    os.mkfifo(go)
    code = (
        "import ctypes, pynvml as n; n.nvmlInit();"
        "n.nvmlDeviceGetMemoryInfo(n.nvmlDeviceGetHandleByIndex(0)); print(flush=True); input();"
        "print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    )
    survivor = *python(LEAVE_BEHIND), sys.executable, "-c", code
    job = machine.start("", "sh", "-c", f'"$@"; read _ < {go}', "-", *survivor)
    job.stdout.readline()
    go.write_text("\n")
    assert job.wait() == 0
    assert machine.has_room("4Gi")
    print(file=job.stdin)
    assert job.stdout.read() == "800\n"  # CUDA_ERROR_NOT_PERMITTED
    assert "the job that started this process has ended" in job.stderr.read()


@pytest.mark.parametrize("server", ["sh", pytest.param("tmux", marks=pytest.mark.long)])
def test_a_server_that_a_job_started_frees_the_card_and_can_run_jobs(machine, server):
    machine.has(4096, 8192)
    result, fifo = machine.folder / "result", machine.folder / "fifo"
    os.mkfifo(fifo)
    run, tenant = " ".join([*GPUSLICE, "run", "--gpus", "2", "--"]), " ".join(TENANT)
    later = f"(echo 1 | {tenant}; echo 1 | {run} {tenant}) > {result}.new 2>&1"
    later += f"; mv {result}.new {result}"
    window = ["sh", "-c", f"exec >&- 2>&-; read _ < {fifo}; {later}"]
    tmux = [shutil.which("tmux") or "tmux", "-S", machine.folder / "tmux", "new", "-d"]
    first = machine.arguments("", *(tmux if server == "tmux" else python(LEAVE_BEHIND)), *window)
    assert gpuslice("simulate", machine.file, "--", *GPUSLICE, *first).returncode == 0
    fifo.write_text("\n")
    wait_for(result.exists, "the later window to finish", 120)
    lines = result.read_text().splitlines()
    assert "the job that started this process has ended" in lines[0]
    assert json.loads(lines[-1])["allowed"]


def test_two_state_folders_and_a_cleaned_one_sell_no_room_twice(machine):
    def elsewhere(memory):
        inside = ("env", f"GPUSLICE_STATE_DIR={machine.folder}/other", *GPUSLICE, "run")
        return gpuslice("simulate", machine.file, "--", *inside, "--memory", memory, "true")

    machine.start("--memory 3Gi", "sh", "-c", "echo; exec cat").stdout.readline()
    assert (elsewhere("1025Mi").returncode, elsewhere("1Gi").returncode) == (75, 0)
    waiter = machine.waiting("")
    for folder in list(machine.folder.glob("state/*/gpuslice-*")):
        folder.rename(machine.folder / folder.name)
    assert (waiter.wait(), "has lost its place" in waiter.stderr.read()) == (75, True)
    assert not machine.has_room("1025Mi")


def test_waiters_are_small_and_outlive_their_planner(machine):
    holder = machine.start("", "sh", "-c", "echo; exec cat")
    holder.stdout.readline()
    waiter = machine.waiting("")
    loaded = Path(f"/proc/{waiter.pid}/maps").read_text()
    assert not any(name in loaded for name in ("numpy", "msgspec", "nvidia"))

    def planners():
        return titled(f"gpuslice planner {machine.folder}")

    (planner,) = planners()
    os.kill(planner, signal.SIGKILL)
    holder.terminate()
    assert waiter.wait() == 0
    wait_for(lambda: not planners(), "the planner to end with its last waiter")


def test_jobs_of_release_015251f_keep_their_room_and_place_and_can_be_cancelled(machine):
    """That release's `run.json`, in a folder that the job has locked."""
    assert machine.has_room("1Gi")
    (state,) = machine.folder.glob("state/simulated-*")
    uuid = made_up_uuid("m", 0)

    def old_run(digit, **fields):
        folder = state / f"gpuslice-run-{digit * 6}{os.getpid():010x}"  # `cancel` goes by this
        folder.mkdir()
        record = {"version": 1, "turn": 1, "owner": "cat (pid 7)", "wanted": [], "grants": []}
        (folder / "run.json").write_text(json.dumps(record | fields))
        return folder

    grant = {"container": "cat", "uuid": uuid, "index": 0, "memory_mib": 3072}
    folder = old_run("a", grants=[grant])
    environment = {"GPUSLICE_LIMITS": str(folder / "limits"), "LD_PRELOAD": str(library())}
    with opened(folder, os.O_RDONLY) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        job = subprocess.Popen(
            ["/bin/cat"], stdin=subprocess.PIPE, env=environment, pass_fds=[lock]
        )
    with job:
        assert not machine.has_room("1025Mi")
        with opened(queued := old_run("b", turn=2, wanted=[uuid]), os.O_RDONLY) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            later = machine.start("--memory 1Gi", "true")
            wait_for(lambda: os.utime(queued) or later.poll(), "the later job to be refused")
        assert "its room is held for job bbbbbb" in later.stderr.read()
        assert machine.command("cancel", "aaaaaa").returncode == 0
        assert job.wait() == -signal.SIGTERM
