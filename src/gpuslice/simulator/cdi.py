"""The CDI spec that puts simulated cards into containers, as nvidia-ctk's does for real ones."""

import json
import platform
from pathlib import Path

from gpuslice.files.stored import write_atomically
from gpuslice.simulator.machine import LIBRARIES, SimulatedMachine, driver_library

_IN_CONTAINER = "/dev/gpuslice-sim"


def write_cdi_spec(machine: SimulatedMachine, folder: Path) -> None:
    description = machine.folder / "cards"
    library_folders = (f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64")
    libraries = [_copied(name, machine.folder) for name in LIBRARIES]
    common = [
        _mount(description, f"{_IN_CONTAINER}/cards"),
        _mount(machine.folder / "state", f"{_IN_CONTAINER}/state", "rw"),
        _mount(description, f"{_IN_CONTAINER}/visible/none"),
        *(_mount(copy, f"{lib}/{copy.name}") for copy in libraries for lib in library_folders),
    ]
    # Any file will do as a card's marker. It plays the part of /dev/nvidiaN.
    names = {card.uuid: [card.uuid] for card in machine.cards if not card.mig}
    for card in machine.cards:
        names |= {name: [card.uuid, name] for each in card.instances for name in each.devices}
    names["all"] = sorted({card.uuid for card in machine.cards}.union(*names.values()))
    devices = [
        {
            "name": name,
            "containerEdits": {
                "mounts": [_mount(description, f"{_IN_CONTAINER}/visible/{uuid}") for uuid in uuids]
            },
        }
        for name, uuids in names.items()
    ]
    spec = {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "containerEdits": {"mounts": common},
        "devices": devices,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "gpuslice-simulated.json", json.dumps(spec, indent=1).encode())


def _copied(name: str, folder: Path) -> Path:
    """Copies a driver library to `folder`, since the runtime cannot see into our own container."""
    write_atomically(folder / name, driver_library(name).read_bytes(), 0o755)
    return folder / name


def _mount(source: Path, target: str, access: str = "ro") -> dict[str, object]:
    return {"hostPath": str(source), "containerPath": target, "options": ["bind", access]}
