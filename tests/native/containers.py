"""Containers made of the same namespaces, cgroups and mounts as a runtime's, and an agent for them.

Run as a script, it is that agent: the real meter, without Kubernetes.
"""

import asyncio
import os
import secrets
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuslice.agent.handover import Handovers
from gpuslice.agent.meter import Meter, Tenant
from gpuslice.agent.processes import cgroup_v2_root
from gpuslice.agent.records import Record, RecordStore
from gpuslice.agent.ways import ByVariable
from gpuslice.core.grants import Grant
from gpuslice.hardware import nvml
from testbed.host import children
from tests.conftest import CHECKOUT

_SET_UP = """
set -e
mount -t overlay overlay -o lowerdir=/etc,upperdir=$0/upper,workdir=$0/work /etc
mount -t tmpfs tmpfs /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /etc/gpuslice
while [ $# != 0 ]; do touch $2; mount --bind -o $3 $1 $2; shift 3; done
echo
exec cat
"""


class Container:
    def __init__(self, node, grants, own_pids):
        self._node, self.id = node, secrets.token_hex(32)
        self.record = Record(uid=str(uuid.uuid4()), pod="default/p", grants=grants)
        self.files = node.store.files(self.record.uid, "main")
        self.cgroup = node.cgroup / f"pod{self.record.uid}" / self.id
        self.cgroup.mkdir(parents=True)
        folder = node.bench.folder / self.id
        for name in ("upper", "work"):
            (folder / name).mkdir(parents=True)
        (node.state / f"{self.record.uid}.id").write_text(self.id)
        node.handovers.prepare(self.record)
        if not node.has_agent():
            size = self.files.readings.stat().st_size
            self.files.readings.write_bytes(b"\1".ljust(size, b"\0"))  # the last reading is old
        mounts = node.handovers.describe(self.record, "main", {}).mounts
        words = [
            w
            for m in mounts
            for w in (m.host_path, m.container_path, "ro" if m.read_only else "rw")
        ]
        pids = ["--pid", "--mount-proc"] if own_pids else []
        unshare = ["unshare", "--mount", "--cgroup", "--fork", "--kill-child", *pids]
        self._first = subprocess.Popen(
            [*self._in_cgroup(), *unshare, "sh", "-c", _SET_UP, folder, *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._first.stdout.readline() == b"\n"
        self._driver = {**node.bench.bare(), "GPUSLICE_SIM_DIR": str(self._hand_over_cards(folder))}

    def _hand_over_cards(self, folder):
        (folder / "visible").mkdir()
        for name in ("cards", "state"):
            (folder / name).hardlink_to(self._node.bench.machine.folder / name)
        for grant in self.record.grants:
            (folder / "visible" / grant.uuid).touch()
        return folder

    def _in_cgroup(self):
        return ["sh", "-c", 'echo $$ >$0/cgroup.procs; exec "$@"', self.cgroup]

    def start(self, *prefix):
        (first,) = children(self._first.pid)
        enter = ["nsenter", "--target", str(first), "--mount", "--cgroup", "--pid"]
        return self._node.bench.start(self._driver, [*self._in_cgroup(), *enter, *prefix])

    def start_with_context(self):
        process = self.start()
        assert process("retain()") > 0
        return process

    def kill(self, process):
        """The process that we started only waits for the one in the container."""
        process.send("os.kill(os.getpid(), 9)")
        process.popen.communicate()

    def host_mib(self, card=0):
        pids = map(int, (self.cgroup / "cgroup.procs").read_text().split())
        listed = self._node.host(f"nvml({card})")[2]
        return sum(listed.get(pid, 0) for pid in pids)

    def close(self):
        (self.cgroup / "cgroup.kill").write_text("1")
        self._first.communicate()
        while self.cgroup.exists():
            with suppress(OSError):
                self.cgroup.rmdir()
        self.cgroup.parent.rmdir()


class ContainerNode:
    def __init__(self, bench):
        self.bench, self.state = bench, bench.folder / "agent"
        self.state.mkdir()
        self.store = RecordStore(self.state)
        self.handovers = Handovers(self.state, self.store, ByVariable())
        self.cgroup = cgroup_v2_root() / f"gpuslice-test-{secrets.token_hex(4)}"
        self.cgroup.mkdir()
        self._containers, self._agent, self._host = [], None, None

    def host(self, expression):
        self._host = self._host or self.bench.start(self.bench.bare())
        return self._host(expression)

    def container(self, *mib, compute=0, own_pids=True):
        grants = tuple(
            Grant(
                container="main", uuid=card.uuid, index=card.index, memory_mib=size, compute=compute
            )
            for card, size in zip(self.bench.machine.cards, mib, strict=False)
        )
        self._containers.append(Container(self, grants, own_pids))
        return self._containers[-1]

    def start_agent(self, *prefix):
        """Returns once it has measured every container that there is."""
        command = [*prefix, sys.executable, "-m", __name__, self.state]
        self._agent = subprocess.Popen(
            command, env=self.bench.bare(), cwd=CHECKOUT, stdout=subprocess.PIPE
        )
        assert self._agent.stdout.readline()

    def has_agent(self):
        return self._agent is not None

    @contextmanager
    def agent_paused(self):
        self._agent.send_signal(signal.SIGSTOP)
        yield
        self._agent.send_signal(signal.SIGCONT)

    def stop_agent(self):
        if self._agent:
            self._agent.kill()
            self._agent.communicate()
            self._agent = None

    def close(self):
        self.stop_agent()
        for container in self._containers:
            container.close()
        self.cgroup.rmdir()


def can_make_containers():
    return os.geteuid() == 0 and cgroup_v2_root() is not None


def _be_agent(state):
    store = RecordStore(state)
    with nvml.session():
        meter, cards = Meter(store), [reading.card for reading in nvml.read_cards()]
        for rounds in range(sys.maxsize):
            tenants = {
                each.uid: Tenant(each, {(state / f"{each.uid}.id").read_text(): "main"})
                for each in store.load()
            }
            meter.measure(tenants, cards)
            if not rounds:
                print(flush=True)
            asyncio.run(meter.until_due())


if __name__ == "__main__":
    _be_agent(Path(sys.argv[1]))
