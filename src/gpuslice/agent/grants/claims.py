"""Which claims carry a record's grants, and which pods have those claims.

Pods may share a claim. They are one tenant, with one record, which lasts until the last has ended.
"""

from collections.abc import Collection

from msgspec.structs import replace

from gpuslice.agent.grants.records import Carriers, Record
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grants
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.kube.annotations import read_claimed
from gpuslice.kube.objects import Pod


def carriers(pod: Pod, grants: Grants = ()) -> Carriers:
    """From the pod alone. Nothing that a tenant could write in a claim counts."""
    if name := delivery_claim(pod):
        return {name: {grant.container: grant.container for grant in grants}}
    try:
        claimed = read_claimed(pod)
    except InputError:
        return {}
    found: Carriers = {}
    names = pod.claim_names()
    for asked in claimed.requests if claimed else ():
        if name := names.get(asked.claim):
            found.setdefault(name, {})[asked.request] = asked.containers[0]
    return found


def with_carriers(record: Record, pod: Pod) -> Record:
    delivery = delivery_claim(pod) is not None
    return replace(record, claims=carriers(pod, record.grants), delivery=delivery)


def uses(pod: Pod) -> list[tuple[str, str, str]]:
    """Each use of a claim: the container, the claim's name, and the request or "" for all."""
    names = pod.claim_names()
    return [
        (container.name, names.get(each.name, ""), each.request)
        for container, _ in pod.containers()
        for each in container.resources.claims
    ]


def granted_as(record: Record, pod: Pod) -> dict[str, str]:
    """By the runtime's ID of each of the pod's containers, the name that its grants are under."""
    under = {
        container: holder
        for container, claim, used in uses(pod)
        for request, holder in record.claims.get(claim, {}).items()
        if used in ("", request)
    }
    return {known: under.get(name, name) for known, name in pod.container_names().items()}


def carried(record: Record) -> Grants:
    containers = {name for each in record.claims.values() for name in each.values()}
    return tuple(grant for grant in record.grants if grant.container in containers)


def with_claims(record: Record, names: Collection[str]) -> Record:
    return replace(record, claims={k: each for k, each in record.claims.items() if k in names})


class ClaimPods:
    """The node's unfinished pods that have claims, of any driver."""

    def __init__(self) -> None:
        self.by_uid: dict[str, Pod] = {}
        self._own: dict[str, Carriers] = {}
        self._by_claim: dict[tuple[str, str], dict[str, Pod]] = {}

    def see(self, pod: Pod) -> None:
        if pod.spec.resource_claims:
            self.forget(pod.metadata.uid)
            self.by_uid[pod.metadata.uid] = pod
            self._own[pod.metadata.uid] = carriers(pod)
            for name in pod.claim_names().values():
                self._by_claim.setdefault((pod.namespace, name), {})[pod.metadata.uid] = pod

    def forget(self, uid: str) -> None:
        if pod := self.by_uid.pop(uid, None):
            del self._own[uid]
            for name in set(pod.claim_names().values()):
                del self._by_claim[pod.namespace, name][uid]
                if not self._by_claim[pod.namespace, name]:
                    del self._by_claim[pod.namespace, name]

    def naming(self, namespace: str, claim: str) -> list[Pod]:
        pods = self._by_claim.get((namespace, claim), {})
        return [pods[uid] for uid in sorted(pods)]

    def sharing(self, record: Record) -> dict[str, list[Pod]]:
        """For each of the record's claims, the pods that have it with no grants of their own."""
        if record.delivery:
            return {}
        found = {
            name: [
                pod
                for pod in self.naming(record.namespace, name)
                if name not in self._own[pod.metadata.uid]
            ]
            for name in record.claims
        }
        return {name: pods for name, pods in found.items() if pods}
