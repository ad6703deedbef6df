"""`gpuslice top` on one machine, with real processes on simulated cards."""

import fcntl
import getpass
import json
import os
import pty
import select
import shlex
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

from testbed.browser import dashboard
from testbed.host import wait_for
from tests.conftest import CHECKOUT, GPUSLICE, gpuslice
from tests.local.conftest import TENANT, ask
from tests.views.web.test_server import view

WORKLOAD = [sys.executable, CHECKOUT / "tests/native/support/workload.py"]


def top(machine, *flags):
    done = gpuslice("top", "--simulate", machine.file, "-o", "json", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_it_shows_what_runs_hold_their_spikes_and_the_queue(machine):
    machine.has(16000)
    spiky = machine.start("--memory 8000Mi", *WORKLOAD)
    print("retain() and free(alloc(1000 * MIB)), alloc(100 * MIB) > 0, info()", file=spiky.stdin)
    assert "(514" in spiky.stdout.readline()
    greedy = machine.start("--memory 4000Mi", *TENANT)
    ask(greedy, 5000)
    assert "waiting" in machine.start("--memory 5000Mi --wait", "true").stderr.readline()

    overview = top(machine, "--suggest-after", "0")
    (card,) = overview["cards"]
    keys = ("used_mib", "peak_mib", "refused_allocations", "suggested_mib", "used_compute")
    assert {t["booked_mib"]: [t[key] for key in keys] for t in card["tenants"]} == {
        8000: [514, 1414, 0, 1792, 0],
        4000: [414, 414, 1, None, 0],
    }
    assert (card["booked_mib"], card["used_mib"]) == (12000, 928)
    (waiter,) = overview["waiting"]
    assert waiter["position"] == 1
    assert waiter["reason"].startswith("It wants 5000 MiB on one card. The most any card has free")
    assert waiter["reason"].endswith("Room is held for it on card 0.")

    (command,) = filter(None, (each["resize_command"] for each in card["tenants"]))
    assert gpuslice(*shlex.split(command)[1:], "--wait=40").stdout.endswith(" has 1792 MiB.\n")


def test_compute_goes_to_the_run_that_has_the_card(machine):
    machine.has(16000)
    busy, idle = (machine.start(f"--memory {n}Mi", *WORKLOAD) for n in (2000, 1000))
    for each in (busy, idle):
        print("retain()", file=each.stdin)
        each.stdout.readline()
    print("share_of_card(5_000_000, 0, time.time() + 600)", file=busy.stdin)

    def computes():
        found = {t["booked_mib"]: t["used_compute"] for t in top(machine)["cards"][0]["tenants"]}
        return found[2000] and found

    assert wait_for(computes, "the busy run to show")[1000] == 0


def test_the_screen_follows_the_machine_and_q_gives_the_terminal_back(machine):
    outer, inner = pty.openpty()
    fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    before = termios.tcgetattr(inner)
    command = [*GPUSLICE, "top", "--simulate", machine.file, "--interval", "0.2"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inner)

    def read_until(words):
        seen, give_up_at = b"", time.monotonic() + 60
        while words not in seen:
            assert select.select([outer], [], [], max(0, give_up_at - time.monotonic()))[0], seen
            seen += os.read(outer, 65536)

    with subprocess.Popen(command, env={**os.environ, "TERM": "xterm"}, **streams) as process:
        try:
            read_until(b"q quit")
            assert termios.tcgetattr(inner) != before
            ask(machine.start("--memory 2000Mi", *TENANT), 1234)
            read_until(b"1648")
            os.write(outer, b"q")
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert termios.tcgetattr(inner) == before
    os.close(outer)
    os.close(inner)


def test_top_and_usage_name_the_process_and_user_that_hold_memory_under_no_limit(machine):
    """Started beside the run and not by it, as an existing tmux server or dockerd would."""
    machine.has(16000)
    ask(machine.start("--memory 2000Mi", *TENANT), 100)
    pid = ask(machine.spawn("simulate", machine.file, "--", *TENANT), 2586)["pid"]
    user, program = getpass.getuser(), Path(f"/proc/{pid}/comm").read_text().strip()
    expected = [{"card": 0, "pid": pid, "user": user, "program": program, "used_mib": 3000}]

    def shown(*command):
        return gpuslice(*command, "--simulate", machine.file).stdout

    assert top(machine)["cards"][0]["unlimited"] == expected
    assert json.loads(shown("usage", "-o", "json"))["unlimited"] == expected
    assert f"{program} (pid {pid}, user {user}) holds 3000 MiB under no limit." in shown("top")
    assert shown("usage").split()[-5:] == ["0", str(pid), user, program, "3000"]


def test_a_light_job_beside_a_busy_one_is_not_idle_and_one_that_rests_is(machine):
    machine.has(16000)
    busy, light, _ = jobs = [
        machine.start(f"--memory {n}Mi", *WORKLOAD) for n in (3000, 2000, 1000)
    ]
    for each in jobs:
        print("retain() and (launch := launcher(function(), 100)) and launch()", file=each.stdin)
        assert each.stdout.readline() == "0\n"
    print("share_of_card(5_000_000, 0, time.time() + 600)", file=busy.stdin)

    def look():
        print("launch()", file=light.stdin)
        light.stdout.readline()
        (row,) = view(served)["nodes"]["rows"][0]["cards"]
        found = {e["tenant"]["booked_mib"]: e["tenant"]["idle_seconds"] for e in row["tenants"]}
        return (found[1000] or 0) >= 4 and found

    with dashboard("--simulate", machine.file) as served:
        found = wait_for(look, "the resting job's time to grow")
    assert max(found[3000], found[2000]) < found[1000]
