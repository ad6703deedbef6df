"""Which pods a record stands for, and what becomes of it as they end.

Mostly there is one, whose UID the record has. Pods that share its claims keep it alive after that.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.agent.grants.claims import ClaimPods, carried, uses, with_claims
from gpuslice.agent.grants.records import Record
from gpuslice.core.model.grants import Grants
from gpuslice.kube.annotations import Lingering
from gpuslice.kube.objects import Pod


def records_by_pod(records: Mapping[str, Record]) -> dict[str, list[str]]:
    """For each pod's UID, those of the records that its processes count against."""
    found = {uid: [uid] for uid in records}
    for uid, record in records.items():
        for sharer in set(record.sharers) - {uid}:
            found.setdefault(sharer, []).append(uid)
    return found


@dataclass(frozen=True)
class Tenants:
    """A view of the guard's dictionaries. It changes none of them."""

    records: Mapping[str, Record]
    pods: Mapping[str, Pod]
    claim_pods: ClaimPods

    def by_pod(self) -> dict[str, list[str]]:
        return records_by_pod(self.records)

    def pods_of(self, record: Record) -> list[Pod]:
        """Those that have not ended, its own first."""
        own = [self.pods[record.uid]] if record.uid in self.pods else []
        if not record.claims:
            return own
        sharing = (pod for pods in self._sharing(record).values() for pod in pods)
        return own + list({pod.metadata.uid: pod for pod in sharing}.values())

    def holdings(self, uid: str) -> list[Grants]:
        """What a pod may use of each record: all of its own, and of another its claims' part."""
        pod, found = self.claim_pods.by_uid.get(uid), []
        names = set(pod.claim_names().values()) if pod else set()
        for record in self.records.values():
            if record.uid == uid and (uid in self.pods or not record.claims):
                found.append(record.grants)
            elif not names.isdisjoint(record.claims):
                shared = [name for name, pods in self._sharing(record).items() if pod in pods]
                found += [carried(with_claims(record, shared))] if shared else []
        return found

    def sharers_of(self, record: Record, holder: str) -> tuple[tuple[str, str], ...]:
        """The other containers that have the grants of `holder`, each after its pod's UID."""
        found = (
            (pod.metadata.uid, container)
            for name, pods in self._sharing(record).items()
            for request, each in record.claims[name].items()
            if each == holder
            for pod in pods
            for container, claim, used in uses(pod)
            if claim == name and used in ("", request)
        )
        return tuple(each for each in dict.fromkeys(found) if each != (record.uid, holder))

    def answering_for(self, uid: str) -> Pod | None:
        """The pod that gets the record's events, and is the next to be evicted for it."""
        pods = self.pods_of(self.records[uid]) if uid in self.records else []
        return min(pods, key=lambda pod: bool(pod.metadata.deletion_timestamp), default=None)

    def carrying(self, namespace: str, claim: str) -> Record | None:
        ours = (each for each in self.records.values() if claim in each.claims)
        live = (each for each in ours if claim not in self._ended_claims(each))
        return next((each for each in live if each.namespace == namespace), None)

    def departed(self) -> set[str]:
        return {
            uid
            for uid, record in self.records.items()
            if not self.pods_of(record) or self._left_behind(record) or self._left(record) - {uid}
        }

    def kept_by(self, with_processes: set[str]) -> set[str]:
        """The records that one of these pods has left."""
        return {uid for uid, each in self.records.items() if self._left(each) & with_processes}

    def lingering(self) -> tuple[Lingering, ...]:
        """Not what a pod still has a claim for. The scheduler books that from the claim."""
        return tuple(
            Lingering(uid=uid, pod=record.pod, grants=grants)
            for uid, record in sorted(self.records.items())
            if not record.waiting and (grants := self._left_behind(record))
        )

    def settled(self, record: Record, is_gone: bool) -> Record | None:
        """The record from now on, if any. `is_gone` is whether its ended pods' processes are."""
        sharing = self._sharing(record)
        if self._ended_claims(record):
            # A pod that names such a claim starts afresh.
            fresh = {uid for uid, pod in self.claim_pods.by_uid.items() if not pod.started}
            others = tuple(uid for uid in record.sharers if uid not in fresh)
            record = replace(record, sharers=others, unprepared=frozenset())
        if record.uid not in self.pods:
            if record.waiting or (is_gone and not sharing):
                return None
            # A claim that nobody has may come back with another allocation.
            record = with_claims(record, sharing)
            if is_gone:
                record = replace(record, grants=carried(record))
        sharers = {pod.metadata.uid for pods in sharing.values() for pod in pods}
        sharers.update(() if is_gone else record.sharers)
        return replace(record, sharers=tuple(sorted(sharers)))

    def _sharing(self, record: Record) -> dict[str, list[Pod]]:
        ended = self._ended_claims(record)
        return {k: pods for k, pods in self.claim_pods.sharing(record).items() if k not in ended}

    def _ended_claims(self, record: Record) -> frozenset[str]:
        """Those that kubelet has unprepared, once the record's own pod has ended too."""
        return frozenset() if record.uid in self.pods else record.unprepared

    def _left(self, record: Record) -> set[str]:
        return {record.uid, *record.sharers} - {pod.metadata.uid for pod in self.pods_of(record)}

    def _left_behind(self, record: Record) -> Grants:
        if record.uid in self.pods:
            return ()
        kept = carried(with_claims(record, self._sharing(record)))
        return tuple(grant for grant in record.grants if grant not in kept)
