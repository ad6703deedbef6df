"""A simulated machine: a folder that the simulated driver's libraries read their cards from."""

import ctypes
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.errors import InputError
from gpuslice.files.folders import ensure_file, exact_modes, make_shared_folder
from gpuslice.files.native import native_library
from gpuslice.hardware import sysfs
from gpuslice.hardware.driver import driver_root
from gpuslice.simulator.description import MOST_CARDS, bus_id, describe

LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")
CONTEXT_MIB = 414
FIRST_LAUNCH_MS = 5
DRIVER = "580.65.06"
_CONTROL_NODE = "dev/nvidiactl"


def driver_library(name: str) -> Path:
    return native_library(f"simdriver/{name}")


@dataclass(frozen=True)
class SimulatedMachine:
    folder: Path
    cards: tuple[Card, ...]

    @classmethod
    def create(
        cls,
        parent: Path,
        node: Node,
        context_mib: int = CONTEXT_MIB,
        context_ms: int = 0,
        driver: str = DRIVER,
        first_launch_ms: int = FIRST_LAUNCH_MS,
        idle_keeps_owner: bool = False,
        devices: Path | None = None,
    ) -> Self:
        """Makes or finds the machine. Everyone who describes one node in `parent` gets the same.

        Its control node is kept in `devices`, if given, where other parents can share it.
        """
        if not 0 < len(node.cards) <= MOST_CARDS:
            raise InputError(
                f"node {node.name} has {len(node.cards)} cards; a simulated machine has from 1 to "
                f"{MOST_CARDS}"
            )
        if not re.fullmatch(r"\d{3,4}(\.\d{1,3}){0,2}", driver, re.ASCII):
            raise InputError(f"{driver!r} is not a driver version; write it like {DRIVER}")
        settings = f"driver {driver}\ncontext {context_mib} {context_ms}"
        settings += f"\nkernels {first_launch_ms} {int(idle_keeps_owner)}"
        description = describe(node.cards, settings)
        layout = str([_CONTROL_NODE, *(card.numa for card in node.cards)])
        name = f"simulated-{hashlib.sha256((description + layout).encode()).hexdigest()[:12]}"
        machine = cls(parent if parent.name == name else parent / name, node.cards)
        if devices is not None:
            make_shared_folder(devices)
            ensure_file(devices / name, 0o666)
        if not machine.folder.exists():
            machine._lay_out(description, devices)
        return machine

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """`base`, changed so that a program finds this machine's driver and no other."""
        libraries = str(driver_library(LIBRARIES[0]).parent)
        changed = {
            **base,
            "GPUSLICE_SIM_DIR": str(self.folder),
            sysfs.ROOT_VARIABLE: str(self.folder / "sys"),
            sysfs.PROC_VARIABLE: str(self.folder / "proc"),
            sysfs.DEV_VARIABLE: str(self.folder / "dev"),
            "LD_LIBRARY_PATH": ":".join(filter(None, [libraries, base.get("LD_LIBRARY_PATH")])),
            "GPUSLICE_LIBRARY_PATH": libraries,  # the limiter keeps it for every child
        }
        changed.pop("CUDA_VISIBLE_DEVICES", None)  # it names the real machine's cards
        changed.pop(driver_root.ROOT_VARIABLE, None)
        return changed

    def enter(self) -> None:
        """Moves this process and its children onto the machine. Call before any use of NVML."""
        environment = self.environment(os.environ)
        os.environ.clear()
        os.environ.update(environment)
        # The search path is fixed at start-up, but a loaded library is found by its name.
        try:
            ctypes.CDLL(str(driver_library("libnvidia-ml.so.1")))
        except OSError as error:
            raise InputError(f"the simulated driver cannot be loaded: {error}") from error

    def _lay_out(self, description: str, devices: Path | None) -> None:
        """Writes the machine's folder, aside and then renamed, since commands may start at once."""
        make_shared_folder(self.folder.parent)
        draft = Path(tempfile.mkdtemp(dir=self.folder.parent, prefix=".new-"))
        files = {draft / "cards": description}
        for position, card in enumerate(self.cards):
            device = sysfs.device_folder(draft / "sys", bus_id(position))
            files[device / "numa_node"] = f"{-1 if card.numa is None else card.numa}\n"
        if in_mig_mode := [at for at, card in enumerate(self.cards) if card.mig]:
            files[draft / "proc/devices"] = "Character devices:\n195 nvidia\n508 nvidia-caps\n"
            minors = (line for position in in_mig_mode for line in _mig_minors(position))
            files[draft / "proc/driver/nvidia-caps/mig-minors"] = "".join(minors)
        with exact_modes():
            for path, text in files.items():
                for folder in reversed(path.relative_to(draft).parents):
                    (draft / folder).mkdir(mode=0o755, exist_ok=True)
                ensure_file(path, 0o644)
                path.write_text(text)
            (draft / "sys/devices").mkdir(mode=0o755)
            (draft / _CONTROL_NODE).parent.mkdir(mode=0o755)
        if devices is None:
            ensure_file(draft / _CONTROL_NODE, 0o666)
        else:
            (draft / _CONTROL_NODE).symlink_to(devices / self.folder.name)
        (draft / "sys/devices/system").symlink_to("/sys/devices/system")  # the CPUs are real
        ensure_file(draft / "state", 0o666)
        draft.chmod(0o1777)
        try:
            draft.rename(self.folder)
        except OSError:
            shutil.rmtree(draft)
            if not self.folder.exists():
                raise


def _mig_minors(position: int) -> Iterator[str]:
    """A card's lines of `mig-minors`. native/simdriver/machine/mig.c expects the same numbers."""
    for instance in range(1, 9):
        minor = 3 + position * 72 + (instance - 1) * 9
        yield f"gpu{position}/gi{instance}/access {minor}\n"
        for compute in range(8):
            yield f"gpu{position}/gi{instance}/ci{compute}/access {minor + 1 + compute}\n"
