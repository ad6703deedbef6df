"""Who is alive, by the Leases in gpuslice's namespace."""

import asyncio
import math
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec import Struct, field

from gpuslice.agent.checks.findings import Check, Finding
from gpuslice.cluster.liveness import Liveness
from gpuslice.kube.annotations import AGENT_LEASE_LABEL
from gpuslice.kube.api import Api, ApiError, leases_path
from gpuslice.kube.objects import Lease, moment
from gpuslice.views.doctor.asking import answer, unanswered

SCHEDULER = Check("scheduler")

_ELECTION = "gpuslice-scheduler"


class _Condition(Struct):
    type: str = ""
    status: str = ""


class _PodStatus(Struct):
    conditions: list[_Condition] = []


class _Replica(Struct):
    status: _PodStatus = field(default_factory=_PodStatus)


@dataclass(frozen=True)
class Leases:
    by_name: dict[str, Lease]
    live: set[str]

    def of_agents(self) -> dict[str, Lease]:
        leases = self.by_name.items()
        return {name: each for name, each in leases if AGENT_LEASE_LABEL in each.metadata.labels}


async def read_leases(api: Api, namespace: str, patience: float) -> Leases:
    """Lists the Leases. Clocks differ, so one that looks stale gets `patience` seconds to renew."""

    async def listed() -> dict[str, Lease]:
        leases, _ = await api.list(leases_path(namespace), Lease)
        return {each.metadata.name: each for each in leases}

    leases, liveness, now = await listed(), Liveness(), datetime.now(UTC)
    for lease in leases.values():
        renewed = moment(lease.spec.renew_time)
        liveness.see(lease, abs(now - renewed).total_seconds() if renewed else math.inf)
    if any(e.spec.holder_identity and not liveness.is_renewed(n) for n, e in leases.items()):
        await asyncio.sleep(patience)
        for later in (await listed()).values():
            liveness.see(later)
    return Leases(leases, set(filter(liveness.is_renewed, leases)))


async def check_scheduler(api: Api, leases: Leases | ApiError, namespace: str) -> Finding:
    if isinstance(leases, ApiError):
        return unanswered(SCHEDULER, leases, f"list leases in {namespace}")
    if _ELECTION not in leases.by_name:
        return SCHEDULER.unknown(
            f"There is no Lease {namespace}/{_ELECTION}. A single scheduler run by hand has none.",
            f"If the chart is installed, see `kubectl -n {namespace} get pods`, or give its "
            "namespace with --agent-namespace.",
        )
    if _ELECTION in leases.live:
        return await _check_leader(api, namespace, leases.by_name[_ELECTION].spec.holder_identity)
    return SCHEDULER.problem(
        f"Nobody renews the Lease {namespace}/{_ELECTION}, so no GPU pod is placed.",
        f"Find the scheduler's pods in `kubectl -n {namespace} get pods`, and read their logs.",
    )


async def _check_leader(api: Api, namespace: str, holder: str) -> Finding:
    """Checks that the leader is ready, since kube-scheduler renews the Lease either way."""
    name = holder.rpartition("_")[0] or holder
    replica = await answer(api.get(f"/api/v1/namespaces/{namespace}/pods/{name}", _Replica))
    if isinstance(replica, _Replica) and _Condition("Ready", "False") in replica.status.conditions:
        return SCHEDULER.warning(
            f"{name} holds the Lease but is not ready, so GPU pods may not be placed.",
            f"If that lasts, run `kubectl -n {namespace} delete pod {name} --force`.",
        )
    return SCHEDULER.ok(f"{holder} leads.")
