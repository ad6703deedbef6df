"""Offering VFIO cards and mediated vGPUs to KubeVirt, as a resource for each model.

They are given whole and counted by kubelet, so our scheduler and ledger have no part in it.
"""

import asyncio
import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.agent.device_plugin.kubelet import Kubelet
from gpuslice.agent.device_plugin.proto.device_plugin_pb2 import DeviceNode, Handover
from gpuslice.agent.device_plugin.server import Device, Plugin
from gpuslice.agent.grants.guard import Refusal
from gpuslice.core.model.errors import InputError
from gpuslice.files.warnings import warn_once
from gpuslice.hardware import pci_names, sysfs, vfio
from gpuslice.hardware.vfio import VfioDevice

log = logging.getLogger(__name__)

_PREFIX = "nvidia.com/"
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_LOOK_SECONDS = 2.0


def resource_names(database: Path | None, flags: Sequence[str]) -> dict[str, str]:
    """The resource name of each PCI device ID. The operator's names win over the database's."""
    database = database or next(filter(Path.is_file, pci_names.USUAL_PLACES), None)
    known = pci_names.read_names(database) if database else {}
    if database and not known:
        raise InputError(f"{database} names no device of NVIDIA's; is it a pci.ids file?")
    names = {kind: pci_names.as_resource(name) for kind, name in known.items()}
    for text in flags:
        kind, _, name = text.partition("=")
        name = name.removeprefix(_PREFIX)
        if not (re.fullmatch(r"[0-9a-fA-F]{4}", kind) and _NAME.fullmatch(name)):
            raise InputError(f"--passthrough-name is {text!r}; write it like 20b0=A100")
        if name.startswith(("gpu", "mig-")):
            raise InputError(
                f"--passthrough-name: {_PREFIX}{name} is for pods; choose another name"
            )
        names[kind.lower()] = name
    return names


class Passthrough:
    def __init__(self, kubelet: Kubelet, names: Mapping[str, str], host: Path = Path("/")) -> None:
        self._host = host
        self._kubelet = kubelet
        self._names = names
        # By ID. A card that goes stays here as unhealthy, since a machine may still have it.
        self._offered: dict[str, VfioDevice] = {}
        # The resource under which a pod has each device, by ID. Kubelet counts by resource, so
        # under a new name it would give the device again, and drop the pod when it restarts.
        self._held_as: dict[str, str] = {}

    async def run(self) -> NoReturn:
        plugins: dict[str, Plugin] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                offers = self.see(await self.look())
                for resource in offers.keys() - plugins.keys():
                    # A socket's path has room for about a hundred bytes.
                    socket = f"gpuslice-{hashlib.sha256(resource.encode()).hexdigest()[:12]}.sock"
                    plugins[resource] = Plugin(
                        self._kubelet, resource, socket, partial(self.allocate, resource)
                    )
                    tasks.create_task(plugins[resource].run())
                for resource, plugin in plugins.items():
                    plugin.advertise(offers.get(resource, []))
                await asyncio.sleep(_LOOK_SECONDS)
        raise AssertionError("the loop ends only by an exception")

    async def look(self) -> list[VfioDevice]:
        """Finds the devices, and asks kubelet under which names pods have them."""
        if self._kubelet.registry.exists():
            self._held_as = {
                device: resource
                for containers in (await self._kubelet.list_devices()).values()
                for by_resource in containers.values()
                for resource, devices in by_resource.items()
                if resource.startswith(_PREFIX)
                for device in devices
            }
        return await asyncio.to_thread(vfio.find_devices, self._host)

    def see(self, found: Sequence[VfioDevice]) -> dict[str, list[Device]]:
        """Takes in the devices found, and returns what to advertise, by resource."""
        before = self._offered
        gone = "it is no longer there for passthrough"
        self._offered = {
            key: replace(old, fault=gone) for key, old in before.items() if not old.mediated
        }
        self._offered |= {device.id: device for device in found}
        offers = defaultdict(list)
        for key, device in self._offered.items():
            if device.fault and (key not in before or before[key].fault != device.fault):
                log.warning("%s is unhealthy: %s", device.id, device.fault)
            if resource := self._resource(device):
                offers[resource].append(Device(device.id, device.numa, device.fault is None))
        return {resource: sorted(devices) for resource, devices in offers.items()}

    async def allocate(self, resource: str, ids: frozenset[str]) -> Handover:
        """Hands the devices over after a fresh look, since one may have changed driver."""
        found = {device.id: device for device in await self.look()}
        for each in sorted(ids):
            if each not in found or found[each].fault:
                why = found[each].fault if each in found else "it is gone"
                raise Refusal(f"{each} cannot be passed through: {why}")
            if (other := self._held_as.get(each, resource)) != resource:
                raise Refusal(f"{each} cannot be passed through: a pod has it as {other}")
        devices = [found[each] for each in sorted(ids)]
        prefix = "MDEV_PCI_RESOURCE" if devices[0].mediated else "PCI_RESOURCE"
        variable = f"{prefix}_{re.sub(r'[/.]', '_', resource.upper())}"
        nodes = [
            DeviceNode(
                container_path=f"/dev/{name}",
                host_path=str(sysfs.dev_root() / name),
                permissions="mrw",
            )
            for name in dict.fromkeys(name for device in devices for name in device.nodes)
        ]
        return Handover(env={variable: ",".join(sorted(ids))}, devices=nodes)

    def _resource(self, device: VfioDevice) -> str | None:
        if device.id in self._held_as:
            return self._held_as[device.id]
        name = (
            "_".join(device.kind.split())
            if device.mediated
            else self._names.get(device.kind) or device.kind
        )
        if _NAME.fullmatch(name):
            return _PREFIX + name
        if device.mediated:
            warn_once(f"{device.id} is not offered, since {name!r} cannot be a resource's name")
            return None
        warn_once(f"{name!r} is no resource name, so {device.kind} is used; see --passthrough-name")
        return _PREFIX + device.kind
