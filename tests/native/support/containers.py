"""Containers made of the same namespaces, cgroups and mounts as a runtime's, and an agent for them.

Run as a script, it is a part of that agent, without Kubernetes: the real meter, or what sets the
driver's own limits.
"""

import asyncio
import json
import os
import secrets
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuslice.agent.container.driver_limits import Allowance, DriverLimits
from gpuslice.agent.container.edits import Containers
from gpuslice.agent.container.injection import ByVariable
from gpuslice.agent.grants.records import Record, RecordStore
from gpuslice.agent.usage.meter import Meter, Tenant
from gpuslice.core.model.grants import Grant
from gpuslice.hardware.driver import activity, cgroups, nvml
from testbed.host import children
from tests.conftest import CHECKOUT

_SET_UP = """
set -e
mount -t overlay overlay -o lowerdir=/etc,upperdir=$0/upper,workdir=$0/work /etc
mount -t tmpfs tmpfs /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /etc/gpuslice
while [ $# != 0 ]; do
    if [ -d $1 ]; then mkdir $2; else touch $2; fi
    mount --bind -o $3 $1 $2
    shift 3
done
echo
exec cat
"""
# The kernel may have neither of the driver's controllers, so plain files stand in for their lists.
_WITH_STAND_INS = """
set -e
for list in $1/cgroup.controllers $1/cgroup.subtree_control $2/cgroup.subtree_control; do
    mount --bind $(mktemp -p $0) $list
done
echo cpu misc >$1/cgroup.controllers
shift 2
exec "$@"
"""


class Container:
    def __init__(self, node, record, own_pids):
        self._node, self.id = node, secrets.token_hex(32)
        self.record = record
        self.files = node.store.files(self.record.uid, "main")
        self.cgroup = node.cgroup / f"pod{self.record.uid}" / self.id
        self.cgroup.parent.mkdir()
        folder = node.bench.folder / self.id
        for name in ("upper", "work"):
            (folder / name).mkdir(parents=True)
        (node.state / f"{self.record.uid}.id").write_text(self.id)
        node.preparer.prepare(self.record)
        if node.sets_driver_limits:
            node.set_driver_limits(self)
        self.cgroup.mkdir()
        if not node.has_agent():
            size = self.files.readings.stat().st_size
            self.files.readings.write_bytes(b"\1".ljust(size, b"\0"))  # the last reading is old
        mounts = node.preparer.describe(self.record, "main", {}).mounts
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
        above = (self.cgroup.parent, self._node.cgroup)
        (folder / "parent-cgroups").write_text(" ".join(str(each.stat().st_ino) for each in above))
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

    def end(self):
        (self.cgroup / "cgroup.kill").write_text("1")
        self._first.wait()

    def close(self):
        self.end()
        self._first.communicate()
        self._node.store.remove(self.record.uid)
        while self.cgroup.exists():
            with suppress(OSError):
                self.cgroup.rmdir()
        self.cgroup.parent.rmdir()


class ContainerNode:
    def __init__(self, bench):
        self.bench, self.state = bench, bench.folder / "agent"
        self.state.mkdir()
        self.store = RecordStore(self.state)
        self.preparer = Containers(self.state, bench.folder / "kubelet", self.store, ByVariable())
        self.sets_driver_limits = False
        self.cgroup = cgroups.root() / f"gpuslice-test-{secrets.token_hex(4)}"
        self.cgroup.mkdir()
        self._containers, self._agent, self._host = [], None, None
        self._setter = None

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
        return self.of_record(
            Record(uid=str(uuid.uuid4()), pod="default/p", grants=grants), own_pids
        )

    def of_record(self, record, own_pids=True):
        self._containers.append(Container(self, record, own_pids))
        return self._containers[-1]

    def set_driver_limits(self, container):
        """As PreStartContainer does."""
        stand_ins = ["sh", "-c", _WITH_STAND_INS, self.bench.folder, cgroups.root(), self.cgroup]
        self._setter = self._setter or subprocess.Popen(
            ["unshare", "--mount", *stand_ins, *self._part("limits")],
            env=self.bench.bare(),
            cwd=CHECKOUT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(container.record.uid, file=self._setter.stdin, flush=True)
        assert self._setter.stdout.readline()

    def with_controller(self):
        """A prefix for a command that is to see the controller as the agent has enabled it."""
        return ["nsenter", "--target", str(self._setter.pid), "--mount"]

    def remove(self, container):
        self._containers.remove(container)
        container.close()

    def _part(self, name):
        return [sys.executable, "-m", __name__, name, self.state]

    def unlimited(self):
        """The processes that a new agent finds without the limiter, by pod."""
        self.start_agent()
        self.stop_agent()
        return self._first_round

    def start_agent(self, *prefix):
        """Returns once it has measured every container that there is."""
        command = [*prefix, *self._part("meter")]
        self._agent = subprocess.Popen(
            command, env=self.bench.bare(), cwd=CHECKOUT, stdout=subprocess.PIPE
        )
        self._first_round = json.loads(self._agent.stdout.readline())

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

    def stop_setter(self):
        if self._setter:
            self._setter.kill()
            self._setter.communicate()
            self._setter = None

    def close(self):
        self.stop_agent()
        self.stop_setter()
        for container in self._containers:
            container.close()
        self.cgroup.rmdir()


def can_make_containers():
    return os.geteuid() == 0 and cgroups.root() is not None


async def _set_limits(store):
    with nvml.session():
        limits = DriverLimits(activity.driver_major())
        async with asyncio.TaskGroup() as tasks:
            resetting = tasks.create_task(limits.keep_resetting([]))
            while uid := (await asyncio.to_thread(sys.stdin.readline)).strip():
                own = [each.grants for each in store.load() if each.uid == uid]
                await limits.apply(Allowance(uid, own))
                print(flush=True)
            resetting.cancel()


def _measure(state):
    store = RecordStore(state)
    with nvml.session():
        meter, cards = Meter(store), [reading.card for reading in nvml.read_cards()]
        for rounds in range(sys.maxsize):
            tenants = {
                each.uid: Tenant(each, {(state / f"{each.uid}.id").read_text(): "main"})
                for each in store.load()
            }
            usages = meter.measure(tenants, cards).usages
            if not rounds:
                print(json.dumps({u.pod: u.unlimited for u in usages if u.unlimited}), flush=True)
            asyncio.run(meter.until_due())


if __name__ == "__main__":
    if sys.argv[1] == "limits":
        asyncio.run(_set_limits(RecordStore(Path(sys.argv[2]))))
    else:
        _measure(Path(sys.argv[2]))
