"""How kubelet aligns CPUs with devices, and what it has given out."""

import logging
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gpuslice.agent import kubelet_files
from gpuslice.agent.device_plugin import slots
from gpuslice.agent.device_plugin.kubelet import Kubelet
from gpuslice.agent.grants.guard import Guard
from gpuslice.core.model.cards import Alignment, TopologyPolicy
from gpuslice.core.model.errors import InputError
from gpuslice.hardware import sysfs
from gpuslice.kube.resources import cpu_wishes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Given:
    alignment: Alignment
    held: slots.Slots


class KubeletView:
    def __init__(self, kubelet: Kubelet, guard: Guard, policy: TopologyPolicy | None) -> None:
        """With no `policy`, the topology manager's policy is read from the running kubelet."""
        self._kubelet = kubelet
        self._guard = guard
        self._stated = policy
        self._read: tuple[int, Alignment] | None = None
        self._inherited: set[str] | None = None

    def settings(self) -> Alignment | None:
        """How kubelet aligns, or None if it need not. Raises OSError while kubelet is down."""
        if all(card.numa is None for card in self._guard.cards):
            return None
        pid = kubelet_files.listener_pid(self._kubelet.registry)
        if self._read is None or self._read[0] != pid:
            self._read, self._inherited = (pid, self._settings_of(pid)), None
        return None if self._read[1].policy is TopologyPolicy.NONE else self._read[1]

    async def given(self, settings: Alignment) -> Given | None:
        """Free CPUs and held slots. None until a restarted kubelet has admitted its pods again."""
        # This first: what kubelet then lists includes the CPUs of every pod admitted by now.
        admitted = [pod for pod in self._guard.pods.values() if pod.admitted]
        pinned, allocatable = await self._kubelet.pinned_by_pod(), await self._kubelet.allocatable()
        if any(p.full_name not in pinned and not p.metadata.deletion_timestamp for p in admitted):
            return None
        by_numa = dict(sorted(sysfs.cpus_by_numa().items()))
        if allocatable.cpus:
            free = allocatable.cpus.difference(
                *(pod.cpus for pod in pinned.values()),
                *self._kept_cpus(),
            )
            settings = replace(
                settings,
                cpus={numa: len(cpus) for numa, cpus in by_numa.items()},
                free_cpus={numa: len(cpus & free) for numa, cpus in by_numa.items()},
                counted=tuple(sorted(pod.metadata.uid for pod in admitted if cpu_wishes(pod))),
            )
        return Given(settings, slots.as_held(pinned.values(), by_numa))

    async def has_heard(self, announced: slots.Slots) -> bool:
        return (await self._kubelet.allocatable()).slots == announced

    def _kept_cpus(self) -> list[set[int]]:
        """The CPUs that kubelet still keeps for each pod. It frees an ended pod's when it admits
        the next, except just after its own start."""
        kept = kubelet_files.cpus_by_pod(self._kubelet.cpu_state)
        ended = set(filter(self._guard.has_ended, kept))
        if self._inherited is None:
            self._inherited = ended
        return [cpus for uid, cpus in kept.items() if uid not in ended or uid in self._inherited]

    def _settings_of(self, pid: int) -> Alignment:
        try:
            found = kubelet_files.topology_settings(Path(f"/proc/{pid}"))
        except InputError as error:
            found = Alignment(policy=TopologyPolicy.BEST_EFFORT)
            if self._stated is None:
                log.warning("kubelet's settings cannot be read: %s. See --topology-policy", error)
        found = replace(found, policy=self._stated or found.policy)
        log.info("kubelet's topology manager policy is taken to be %s", found.policy)
        return found
