import importlib.metadata
import os
import subprocess
from pathlib import Path

import pytest

from gpuslice.core.model.grants import Grant
from gpuslice.limiter import neighbours
from gpuslice.limiter.files import library, limits_text, rewrite_limits
from gpuslice.simulator.machine import SimulatedMachine
from tests.builders import node
from tests.conftest import CHECKOUT
from tests.native.support.containers import ContainerNode, can_make_containers
from tests.native.support.process import Process

ROUTES = ["linked", "handle", "default", "next", "lookup", "lookup-of-lookup"]


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def nvidia_header(package, name):
    return next(f.locate() for f in importlib.metadata.files(package) if f.name == name)


class Bench:
    """A simulated machine, and processes on it with or without the limiter."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.use(node(16000, 16000, reserved_mib=400))

    def use(self, machine, **options):
        self.machine = SimulatedMachine.create(self.folder, machine, **options)

    def bare(self):
        return self.machine.environment(os.environ)

    def limited(self, *mib, name="workload", compute=0, burst=False, listed=False):
        """The environment of a workload with these limits on cards 0, 1...; 0 is no grant.

        Unless it is `listed` it has no activity file, like a container of an earlier release.
        """
        limits, usage = self.folder / f"{name}.limits", self.folder / f"{name}.usage"
        grants = self._grants(mib, name, compute)
        limits.write_bytes(limits_text(grants, usage, burst=burst))
        usage.touch()
        if listed:
            (self.folder / f"{name}.neighbours").symlink_to(self.folder)
            neighbours.ensure_activity(self.activity(name), 0o644)
            neighbours.enter(self.folder, name, self.activity(name), grants)
        return {**self.bare(), "LD_PRELOAD": str(library()), "GPUSLICE_LIMITS": str(limits)}

    def activity(self, name):
        return self.folder / f"{name}.activity"

    def resize(self, *mib, name="workload", compute=0):
        grants, usage = self._grants(mib, name, compute), self.folder / f"{name}.usage"
        rewrite_limits(self.folder / f"{name}.limits", limits_text(grants, usage))
        if self.activity(name).exists():
            neighbours.enter(self.folder, name, self.activity(name), grants)

    def _grants(self, mib, name, compute):
        return tuple(
            Grant(
                container=name, uuid=card.uuid, index=card.index, memory_mib=size, compute=compute
            )
            for card, size in zip(self.machine.cards, mib, strict=False)
            if size != 0
        )

    def start(self, environment, prefix=()):
        self.processes.append(Process(environment, prefix))
        return self.processes[-1]

    def compile(self, source, output, *flags, compiler="cc"):
        path = self.folder / output
        command = [
            compiler,
            "-g",
            "-D_GNU_SOURCE",
            "-Wall",
            "-Wextra",
            "-Werror",
            f"-I{CHECKOUT}/native/include",
        ]
        subprocess.run(
            [*command, Path(__file__).with_name("programs") / source, "-o", path, *flags],
            check=True,
        )
        return path


@pytest.fixture
def bench(tmp_path):
    made = Bench(tmp_path)
    yield made
    for process in made.processes:
        process.kill()


@pytest.fixture
def on(bench):
    """Gives a node for containers, on this version of the driver."""
    if not can_make_containers():
        pytest.skip("needs root and cgroup v2")
    made = ContainerNode(bench)

    def on_driver(version):
        bench.use(node(16000, 16000), driver=version)
        made.sets_driver_limits = int(version.partition(".")[0]) >= 615
        return made

    yield on_driver
    made.close()
