"""What test_hardware.py's scripts use. They run in a process of their own, on simulated cards."""

import asyncio
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pynvml

from gpuslice.agent.cards.dynamic_mig import DynamicMig
from gpuslice.agent.cards.inventory import CardInventory, CardSettings
from gpuslice.agent.cards.mig_specs import MigSpecs
from gpuslice.agent.grants.guard import Guard
from gpuslice.agent.grants.records import RecordStore
from gpuslice.core.model.errors import InputError
from gpuslice.core.placing.policies import BestFit
from gpuslice.hardware.driver import nvml
from gpuslice.kube.objects import KubeNode, Metadata
from gpuslice.views.demo import tenant
from tests.builders import pod
from tests.scheduler.harness import bound

logging.basicConfig()
pynvml.nvmlInit()
folder = Path(os.environ["GPUSLICE_SIM_DIR"])
cdi = folder / "cdi"


def show(*values):
    print(msgspec.json.encode(values).decode())


def cards():
    return [reading.card for reading in nvml.read_cards()]


def operator(*changes):
    subprocess.check_output([sys.executable, "tests/mig_tool.py", "0", *changes])


def stranger():
    """A process with a context on the first device."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, tenant.__file__], text=True, bufsize=1, **pipes)
    print(0, file=process.stdin)
    process.stdout.readline()
    return process


def specs():
    return [json.loads(path.read_text()) for path in cdi.glob("gpuslice-mig-*")]


class Agent:
    def __init__(self, boot="one", published=None):
        cdi.mkdir(exist_ok=True)
        (cdi / "broken.yaml").write_text("[")
        theirs = "{cdiVersion: 0.7.0, kind: nvidia.com/gpu, containerEdits: {env: [A=b]}}"
        (cdi / "nvidia.yaml").write_text(theirs)
        self.guard = Guard("a", RecordStore(folder / "agent"), BestFit())
        self.mig = DynamicMig(folder / "agent", MigSpecs([cdi], "nvidia.com/gpu"), boot)
        self.mig.recover(published, self.guard.records.values())
        self._inventory = CardInventory(
            self.guard, self.mig, CardSettings(dynamic_mig="0"), lambda: None
        )
        self.survey()

    def survey(self):
        """The first card's instances, and whether each is unusable."""
        self.guard.settle(self.guard.departed())
        asyncio.run(self._inventory.survey())
        return [(each.profile, each.unusable) for each in self.guard.cards[0].instances]

    def arrive(self, memory):
        new = bound(pod("p", memory, annotations={"gpuslice.io/isolation": "mig"}), "a")
        self.guard.see_pod(new)
        self.guard.settle(self.guard.departed())
        return new

    def waits(self, known):
        return self.guard.records[known.metadata.uid].waiting

    def provide(self, known):
        records = self.guard.records
        try:
            asyncio.run(self.mig.provide(records[known.metadata.uid], records, self.guard.cards))
        except InputError as error:
            return str(error)

    def mark(self, name, text):
        self._inventory.see_node(KubeNode(Metadata(annotations={f"gpuslice.io/{name}": text})))
