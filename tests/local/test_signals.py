"""Signals and job control reach a command under `run` as they would without it."""

import os
import pty
import select
import shlex
import signal
import sys
from pathlib import Path

import pytest

from testbed.host import is_alive, wait_for
from tests.conftest import GPUSLICE
from tests.local.conftest import python

MARKER = signal.SIGRTMIN  # `run` passes it on after any signal that came before it
ECHO = """
import os, signal as s
s.pthread_sigmask(s.SIG_BLOCK, heard := {s.SIGINT, s.SIGTERM, s.SIGHUP, s.SIGUSR1, s.SIGRTMIN})
print("ready", os.getpid(), os.getppid(), flush=True)
while True: print("got", s.sigwaitinfo(heard).si_signo, flush=True)
"""


class Terminal:
    """A command as the leader of a session, on a terminal of its own."""

    def __init__(self, *command, **variables):
        self.pid, self.descriptor = pty.fork()
        if self.pid == 0:
            os.execvpe(command[0], list(map(str, command)), {**os.environ, **variables})
        self._unread = ""

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def until(self, words):
        """What was shown before these words."""
        while words not in self._unread:
            assert select.select([self.descriptor], [], [], 120)[0], self._unread
            self._unread += os.read(self.descriptor, 4096).decode(errors="replace")
        before, _, self._unread = self._unread.partition(words)
        return before

    def after(self, word):
        self.until(word)
        return self.until("\r\n").split()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self.pid, signal.SIGKILL)
        os.close(self.descriptor)
        os.waitpid(self.pid, 0)


WAYS = {
    "to run": lambda terminal, number: os.kill(terminal.pid, number),
    "to its group": lambda terminal, number: os.killpg(terminal.pid, number),
    "by the terminal": lambda terminal, _: terminal.type("\x03"),
}


def received(terminal, way, number):
    WAYS[way](terminal, number)
    got = terminal.after("got ")
    os.kill(terminal.pid, MARKER)
    while (line := terminal.after("got ")) != [str(MARKER)]:
        got += line
    return list(map(int, got))


def test_each_signal_arrives_once_however_it_was_sent(machine):
    with Terminal(*GPUSLICE, *machine.arguments("", *python(ECHO))) as terminal:
        terminal.after("ready")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1) * 3:
            for way in list(WAYS)[: 3 if number == signal.SIGINT else 2]:
                assert received(terminal, way, number) == [number], way


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("way", WAYS)
def test_a_hundred_jobs_each_get_their_signal_once(machine, way):
    number = signal.SIGINT if way == "by the terminal" else signal.SIGTERM
    for _ in range(100):
        with Terminal(*GPUSLICE, *machine.arguments("--wait", *python(ECHO))) as terminal:
            terminal.after("ready")
            assert received(terminal, way, number) == [number]


def test_a_command_that_leaves_the_group_still_gets_the_terminals_signals(machine):
    code = f"import os; os.setpgid(0, 0)\n{ECHO}"
    with Terminal(*GPUSLICE, *machine.arguments("", *python(code))) as terminal:
        pid = int(terminal.after("ready")[0])
        try:
            assert received(terminal, "by the terminal", signal.SIGINT) == [signal.SIGINT]
        finally:
            os.kill(pid, signal.SIGKILL)


def test_a_group_that_the_command_has_made_stops_continues_and_ends_with_runs(machine):
    code = "import os; os.setpgid(0, 0); os.fork(); os.write(1, b'%d\\n' % os.getpid()); input()"
    process = machine.start("", *python(code), process_group=0)
    pids = [process.pid, *(int(process.stdout.readline()) for _ in range(2))]
    try:
        os.killpg(process.pid, signal.SIGTSTP)
        wait_for(lambda: set(map(state_of, pids)) == {"T"}, "all to stop")
    finally:
        os.killpg(process.pid, signal.SIGCONT)
    wait_for(lambda: "T" not in map(state_of, pids), "all to continue")
    os.killpg(process.pid, signal.SIGTERM)
    wait_for(lambda: not any(map(is_alive, pids)), "all to end")


def test_nohup_still_ignores_a_hangup(machine):
    code = "print(flush=True); print(input())"
    process = machine.start(
        "", *python(code), preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    print("alive", file=process.stdin)
    assert (process.stdout.read(), process.wait()) == ("alive\n", 0)


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def blocks(pid, number):
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigBlk:")[2].split()[0]
    return int(mask, 16) >> number - 1 & 1


def test_a_shells_job_control_works_on_a_job_that_reads_the_terminal(machine):
    # With no handler: Python can go back to reading, and so be stopped again, before it runs one.
    code = (
        "import os; print('ready', os.getpid(), flush=True)\n"
        "while True: print(input().upper(), flush=True)"
    )
    script = machine.folder / "job.py"
    script.write_text(code)
    line = shlex.join(map(str, [*GPUSLICE, *machine.arguments("", sys.executable, "-S", script)]))
    with Terminal("bash", "--norc", "--noediting", "-ib", PS1="prompt>", HISTFILE="") as shell:
        shell.type(f"{line}\n")
        pid = int(shell.after("ready")[0])
        for word in ("one", "two"):
            shell.type(f"{word}\n")
            shell.until(word.upper())
            shell.type("\x1a")
            shell.until("Stopped")
            assert state_of(pid) == "T"
            shell.type("bg; wait %1; echo status $?\n")  # where reading stops it again
            shell.until(f"status {128 + signal.SIGTTIN}")
            shell.type("fg\n")
            wait_for(lambda: state_of(pid) != "T", "the job to continue")
        shell.type("\x1a")
        shell.until("Stopped")
        run = os.getpgid(pid)
        shell.type("kill %1\n")
        wait_for(lambda: not is_alive(run), "the job to end")
        shell.type("/bin/true\n")  # bash may not report it until it has waited for something
        shell.until("Exit 143")


def test_run_follows_a_command_that_is_stopped_and_continued_by_its_own_pid(machine):
    code = "import os; print(os.getpid(), flush=True); input()"
    process = machine.start("", *python(code), process_group=0)
    pid = int(process.stdout.readline())
    for target, stop in ((pid, signal.SIGSTOP), (process.pid, signal.SIGTSTP)):
        os.kill(target, stop)
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        assert state_of(pid) == "T"
        os.kill(target, signal.SIGCONT)
        wait_for(lambda: "T" not in (state_of(pid), state_of(process.pid)), "both to continue")
        wait_for(lambda: blocks(process.pid, signal.SIGTSTP), "run to listen again")
    print(file=process.stdin)
    assert process.wait() == 0


def test_a_terminal_is_kept_told_of_the_waiters_place(machine):
    machine.start("", "sh", "-c", "echo; exec cat").stdout.readline()
    first = machine.waiting("")
    with Terminal(*GPUSLICE, *machine.arguments("--wait", "true"), TERM="xterm") as terminal:
        terminal.until("is number 2 in the queue. It wants 1 whole card.")
        first.kill()
        terminal.until("is number 1 in the queue.")
        terminal.until("Room is held for it on card 0.")
