"""The life of a job, from the queue to its exit status."""

import json
import os
import signal
import sys

from gpuslice.local.job.linux import inheritable_copy, set_title
from gpuslice.local.job.messages import Inbox, say
from gpuslice.local.job.pinning import pin
from gpuslice.local.job.relay import supervise
from gpuslice.local.job.ticket import Ticket
from gpuslice.local.job.waiter import wait_for_start


def main() -> None:
    with os.fdopen(int(sys.argv[1])) as file:
        ticket: Ticket = json.load(file)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    inbox, start = Inbox(ticket["listener"]), ticket["start"]
    if start is None:
        set_title(f"gpuslice run {ticket['id']} (waiting) {' '.join(ticket['arguments'])}")
        signal.pthread_sigmask(signal.SIG_SETMASK, ticket["blocked_signals"])
        start, marks = wait_for_start(ticket, inbox)
        for mark in marks:
            ticket["marks"].append(inheritable_copy(mark))
            os.close(mark)
    # Without the arguments, so that `pkill -f train.py` signals only the command.
    set_title(f"gpuslice run {ticket['id']}")
    try:
        pin(start["numa_nodes"], start["cpus"], ticket["strict_numa"])
    except OSError as error:
        nodes = ", ".join(map(str, start["numa_nodes"]))
        say(f"--numa strict: memory cannot be kept on NUMA node {nodes}: {error.strerror}")
        sys.exit(2)
    ticket["environment"] |= start["variables"]
    status = supervise(ticket, inbox)
    if status == -signal.SIGINT:
        # A shell stops its loop or script only if we die of the interrupt too.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
    os._exit(status if status >= 0 else 128 - status)
