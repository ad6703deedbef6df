"""The ways in which a container runtime can be told to give a container its cards."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from gpuslice.agent.cards.mig_specs import VISIBLE
from gpuslice.agent.grants.guard import Refusal
from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import Grants
from gpuslice.hardware import sysfs

RUNTIME_CDI_PREFIX = "runtime.nvidia.com/gpu="
_CONTROL_DEVICES = ("nvidiactl", "nvidia-uvm")
_OPTIONAL_DEVICES = ("nvidia-uvm-tools", "nvidia-modeset")
# What CUDA, NVML and the video codecs load by name. Most are there under a long name and a short.
_LIBRARY = re.compile(
    r"(libcuda|libcudadebugger|libnvcuvid"
    r"|libnvidia-(?:ml|ptxjitcompiler|nvvm\d*|gpucomp|encode|opticalflow))\.so\.[\d.]+"
)
# glibc looks in the first on Debian and Ubuntu, and in the second on Red Hat's systems.
_LOADERS_FOLDERS = ("/usr/lib", "/usr/lib64")
# CUDA images set the variable to `all`, which NVIDIA's runtime would act on.
NONE_VISIBLE = {VISIBLE: "void"}


class Mount(NamedTuple):
    host_path: str
    container_path: str
    read_only: bool = True


@dataclass
class Edits:
    """What a runtime must add to a container, whichever API of kubelet's carries it there."""

    env: dict[str, str] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)  # nodes, at the same path inside
    cdi_devices: list[str] = field(default_factory=list)


class Injection(Protocol):
    def give(self, grants: Grants, cards: Sequence[Card]) -> Edits:
        """The edits that hand over these grants, except MIG instances that are yet to be made."""


@dataclass(frozen=True)
class ByCdi:
    kind: str

    def give(self, grants: Grants, cards: Sequence[Card]) -> Edits:
        devices = [f"{self.kind}={uuid}" for uuid in _uuids(grants)]
        return Edits(env=dict(NONE_VISIBLE), cdi_devices=devices)


@dataclass(frozen=True)
class ByVariable:
    prefix: str = ""

    def give(self, grants: Grants, cards: Sequence[Card]) -> Edits:
        return Edits(env={VISIBLE: ",".join(self.prefix + uuid for uuid in _uuids(grants))})


@dataclass(frozen=True)
class ByDevices:
    """Gives device nodes and the driver's folder. For runtimes without CDI."""

    driver_folder: Path
    host_root: Path = Path("/")

    def give(self, grants: Grants, cards: Sequence[Card]) -> Edits:
        minors = {card.uuid: card.minor for card in cards}
        if any(grant.mig for grant in grants):
            raise Refusal("--handover devices cannot give MIG instances; use cdi on this node")
        if unknown := [grant.uuid for grant in grants if minors.get(grant.uuid) is None]:
            raise Refusal(f"NVML does not tell the device number of {unknown[0]}")
        names = [*(f"nvidia{minors[grant.uuid]}" for grant in grants), *_CONTROL_DEVICES]
        names += [name for name in _OPTIONAL_DEVICES if (sysfs.dev_root() / name).exists()]
        driver = Mount(str(self.driver_folder), "/usr/local/nvidia")
        nodes = [f"/dev/{name}" for name in names]
        return Edits(
            env=dict(NONE_VISIBLE), mounts=[driver, *self._in_usual_places()], devices=nodes
        )

    def _in_usual_places(self) -> Iterator[Mount]:
        """Not every image looks in /usr/local/nvidia: CUDA's own of 12.8.1 and 12.9 do not.

        Setting LD_LIBRARY_PATH would replace the image's, which we cannot see.
        """
        seen = self.host_root / self.driver_folder.relative_to("/")
        names = sorted((each.name for each in seen.glob("lib64/*")), key=len, reverse=True)
        shortest = {found[1]: name for name in names if (found := _LIBRARY.fullmatch(name))}
        for name in sorted(shortest.values()):
            for folder in _LOADERS_FOLDERS:
                yield Mount(str(self.driver_folder / "lib64" / name), f"{folder}/{name}")
        if os.access(seen / "bin/nvidia-smi", os.F_OK):
            yield Mount(str(self.driver_folder / "bin/nvidia-smi"), "/usr/bin/nvidia-smi")


def _uuids(grants: Grants) -> list[str]:
    return [uuid for g in grants for uuid in (g.mig.devices if g.mig else [g.uuid])]
