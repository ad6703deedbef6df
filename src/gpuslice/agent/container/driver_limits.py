"""Having the driver itself hold each pod to its booking, where it can.

Before Linux 6.14 it counts nothing that was allocated before the limit was set. A container's
cgroup is made only as it starts, so the limit goes on its pod's, which is there beforehand.
"""

import asyncio
import os
import select
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from gpuslice.agent.processes import POD_CGROUP
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grants, peaks
from gpuslice.core.model.units import MIB
from gpuslice.files.warnings import warn_once
from gpuslice.hardware.driver import cgroups
from gpuslice.limiter.usage import FIRST_DRIVER_WITH_CGROUP_LIMITS


@dataclass(frozen=True)
class Allowance:
    """All that one pod may use."""

    uid: str
    holdings: list[Grants]  # of each record, since those add up
    # kubelet may be asking for another pod of its claim, and not have made this one's cgroup.
    may_lack_cgroup: bool = False


@dataclass
class _Pod:
    cgroup: Path
    limits: dict[str, int]  # bytes, by card
    events: int  # a descriptor of cgroup.events
    has_processes: bool = False


class DriverLimits:
    def __init__(self, driver: int) -> None:
        self._root = cgroups.root() if driver >= FIRST_DRIVER_WITH_CGROUP_LIMITS else None
        self._pods: dict[str, _Pod] = {}
        self._changes = select.epoll()
        self._lock = threading.Lock()
        self._turns = asyncio.Lock()  # a pod's second claim raises its limit, so order matters

    async def apply(self, allowance: Allowance) -> None:
        """Sets the pod's limits in the driver. A failure only warns, as the limiter still holds."""
        if self._root is not None:
            async with self._turns:
                await asyncio.to_thread(self._apply, self._root, allowance)

    async def keep_resetting(self, running: Iterable[Allowance]) -> NoReturn:
        """Limits the `running` pods, and from then on resets each pod's limits as its cgroup
        empties. The driver keeps a removed cgroup's limits, and kubelet removes it before we
        hear."""
        for allowance in running:
            await self.apply(allowance)
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        while True:
            loop.add_reader(self._changes.fileno(), changed.set)
            try:
                await changed.wait()
            finally:
                loop.remove_reader(self._changes.fileno())
            changed.clear()
            await asyncio.to_thread(self._follow)

    def _apply(self, root: Path, allowance: Allowance) -> None:
        if not (limits := _limits(allowance)):
            return
        with self._lock:
            try:
                cgroup = _find_pod(root, allowance.uid)
                if cgroup is None and allowance.may_lack_cgroup:
                    return
                if cgroup is None:
                    raise InputError(f"no cgroup of its pod is below {root}")
                cgroups.enable_controllers(root, cgroup)
                events = os.open(cgroup / "cgroup.events", os.O_RDONLY | os.O_CLOEXEC)
                self._forget(allowance.uid)
                pod = self._pods[allowance.uid] = _Pod(cgroup, limits, events)
                self._changes.register(events, select.EPOLLPRI)
                pod.has_processes = _has_processes(pod)
            except (InputError, OSError) as error:
                warn_once(f"the driver's own memory limit cannot be set: {error}")
            else:
                _set(pod)

    def _follow(self) -> None:
        with self._lock:
            for uid, pod in list(self._pods.items()):
                try:
                    had_processes, pod.has_processes = pod.has_processes, _has_processes(pod)
                except OSError:  # the cgroup has gone
                    self._forget(uid)
                    continue
                # It can be empty between two containers, and that after the second's `apply`.
                if pod.has_processes and not had_processes:
                    _set(pod)
                elif had_processes and not pod.has_processes:
                    for uuid in pod.limits:
                        with suppress(InputError):
                            cgroups.set_limit(uuid, pod.cgroup, None)

    def _forget(self, uid: str) -> None:
        if pod := self._pods.pop(uid, None):
            os.close(pod.events)


def _limits(allowance: Allowance) -> dict[str, int]:
    limits: Counter[str] = Counter()
    for grants in allowance.holdings:
        # A MIG instance holds its tenant by itself.
        loads = peaks([grant for grant in grants if grant.memory_mib and not grant.mig])
        limits.update({uuid: load.memory_mib * MIB for uuid, load in loads.items()})
    return limits


def _set(pod: _Pod) -> None:
    for uuid, limit in pod.limits.items():
        try:
            cgroups.set_limit(uuid, pod.cgroup, limit)
        except InputError as error:
            warn_once(f"the driver's own memory limit cannot be set on {uuid}: {error}")


def _has_processes(pod: _Pod) -> bool:
    """Whether the pod's cgroup is populated. Reading also acknowledges the last change."""
    return b"populated 1" in os.pread(pod.events, 256, 0)


def _find_pod(root: Path, uid: str) -> Path | None:
    """The pod's cgroup. It searches level by level, to find the outermost of that name."""
    folders = [root]
    for folder in folders:
        if (name := POD_CGROUP.search(folder.name)) and name[1].replace("_", "-") == uid:
            return folder
        with suppress(OSError):
            folders += [Path(entry.path) for entry in os.scandir(folder) if entry.is_dir()]
    return None
