import os
import time
from functools import cached_property

from tests.conftest import CHECKOUT
from tests.native.support.process import Process

LIMITER = CHECKOUT / "src/gpuslice/_native/libgpuslice.so"


class Rig:
    """One card, processes on it with or without the limiter, and the host's view of them."""

    def __init__(self, folder, real, **simulated):
        self.folder, self.real, self.processes = folder, real, []
        self.index = int(os.environ.get("GPUSLICE_TEST_CARD", "0"))
        self._machine = dict(os.environ) if real else self._simulated(simulated)
        self.host = self.start(self._machine)
        self.uuid = self.host(f"uuid({self.index})")

    def _simulated(self, options):
        from gpuslice.simulator.machine import SimulatedMachine
        from tests.builders import node

        return SimulatedMachine.create(self.folder, node(16000), **options).environment(os.environ)

    def bare(self):
        return {**self._machine, "CUDA_VISIBLE_DEVICES": self.uuid}

    def limited(self, mib, share="", burst=False, name="workload"):
        limits, usage = self.folder / f"{name}.limits", self.folder / f"{name}.usage"
        card = f"card {self.uuid} {int(mib) << 20} {share}".strip()
        lines = ["gpuslice-limits 2", f"usage {usage}", *["burst"] * burst, card, "end", ""]
        limits.write_text("\n".join(lines))
        usage.touch()
        return {**self.bare(), "LD_PRELOAD": str(LIMITER), "GPUSLICE_LIMITS": str(limits)}

    def listed(self, name, share=0, burst=False):
        """The same for a tenant that its neighbours know of."""
        activity = self.folder / f"{name}.activity"
        activity.touch()
        (self.folder / f"{name}.neighbours").symlink_to(self.folder)
        (self.folder / f"gpuslice-tenant.{name}.0.{self.uuid}.{share}").hardlink_to(activity)
        return self.limited(2048, share if 0 < share < 100 else "", burst, name)

    def start(self, environment):
        self.processes.append(Process(environment))
        return self.processes[-1]

    def with_context(self, environment):
        process = self.start(environment)
        assert process("retain()") > 0
        return process

    @cached_property
    def context_mib(self):
        process = self.with_context(self.bare())
        size = self.host_mib(process)
        assert size, "NVML does not show our processes' memory, so there is nothing to compare with"
        self.kill(process)
        return size

    def host_mib(self, *processes):
        listed = self.host(f"nvml({self.index})")[2]
        return sum(listed.get(process.popen.pid, 0) for process in processes)

    def kill(self, process):
        process.kill()
        while self.host_mib(process):
            time.sleep(0.05)

    def end_tenants(self):
        for process in self.processes[1:]:
            process.kill()
        del self.processes[1:]

    def close(self):
        for process in self.processes:
            process.kill()
