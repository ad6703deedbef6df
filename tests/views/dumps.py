"""A cluster as kubectl would save it, built a line at a time."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import msgspec

from gpuslice.cluster.holdings import holding
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.usage import CardUsage, NodeUsage, TenantUsage
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import FirstFit
from gpuslice.dialects.pods import pod_request
from gpuslice.files import stored
from gpuslice.kube.annotations import AGENT_LEASE_LABEL, KEPT_ROOM, USAGE, Assignment, KeptRoom
from gpuslice.kube.objects import Lease, LeaseSpec, Metadata, QuotaSpec, ResourceQuota
from gpuslice.views.overview.build import Viewer
from gpuslice.views.overview.sources import Origin, open_source
from tests.builders import kube_node
from tests.scheduler.harness import bound

_KINDS = {
    "nodes": ("v1", "Node"),
    "pods": ("v1", "Pod"),
    "leases": ("coordination.k8s.io/v1", "Lease"),
    "resourcequotas": ("v1", "ResourceQuota"),
    "namespaces": ("v1", "Namespace"),
    "poddisruptionbudgets": ("policy/v1", "PodDisruptionBudget"),
    "priorityclasses": ("scheduling.k8s.io/v1", "PriorityClass"),
    **{
        plural: ("resource.k8s.io/v1", kind)
        for plural, kind in (
            ("resourceclaims", "ResourceClaim"),
            ("resourceclaimtemplates", "ResourceClaimTemplate"),
            ("deviceclasses", "DeviceClass"),
            ("resourceslices", "ResourceSlice"),
        )
    },
}


def written(folder, manifests):
    path = folder / "pods.json"
    path.write_text(json.dumps(manifests))
    return path


class Dump:
    def __init__(self, *nodes):
        self.now = datetime.now(UTC)
        self.ledger = Ledger(nodes)
        self.nodes = {node.name: kube_node(node) for node in nodes}
        for each in self.nodes.values():
            each.status.allocatable = {"gpuslice.io/gpu": "32"}
        self.pods, self.quotas = [], []
        self.namespaces, self.budgets, self.classes = [], [], []
        self.ages = dict.fromkeys(self.nodes, 0)
        self.used = {}
        self.dra = []  # as JSON

    def run(self, pod, waiting=False, **usage):
        """Places it, if it fits. `usage` is what the agent reports of each of its containers."""
        nodes = [state.emptied() if waiting else state for state in self.ledger.states()]
        if (found := place(nodes, pod_request(pod), FirstFit())) is None:
            return None
        uid = pod.metadata.uid
        pod = bound(pod, found.node, Assignment(uid=uid, grants=found.grants, waiting=waiting))
        self.pods.append(pod)
        self.ledger.book(uid, holding(pod))
        for grant in found.grants if usage else ():
            self.report(grant.uuid, pod, grant.container, **usage)
        return pod

    def wait(self, pod, seconds=0):
        pod.metadata.creation_timestamp = (self.now - timedelta(seconds=seconds)).isoformat()
        self.pods.append(pod)
        return pod

    def quota(self, namespace, hard, **spec):
        metadata = Metadata(name=f"q{len(self.quotas)}", namespace=namespace)
        self.quotas.append(ResourceQuota(metadata=metadata, spec=QuotaSpec(hard=hard, **spec)))

    def terminate(self, pod):
        pod.metadata.deletion_timestamp = (self.now + timedelta(seconds=30)).isoformat()
        return pod

    def keep(self, pod, awaited, hold=False):
        """Notes room for a waiting pod on the first node, as the scheduler does."""
        found = place([self.ledger.states()[0].emptied()], pod_request(pod), FirstFit())
        uids = tuple(each.metadata.uid for each in awaited)
        kept = KeptRoom(
            uid=pod.metadata.uid,
            node=found.node,
            grants=found.grants,
            awaited=uids,
            victims=() if hold else uids,
            hold=hold,
            since=0,
        )
        pod.metadata.annotations[KEPT_ROOM] = stored.encode(kept)
        return pod

    def report(self, card, pod, container="main", **usage):
        tenant = TenantUsage(uid=pod.metadata.uid, container=container, **usage)
        self.used.setdefault(card, {})[tenant.uid, container] = tenant

    def lease(self, name):
        cards = []
        for card in self.ledger.node(name).cards:
            tenants = tuple(self.used.get(card.uuid, {}).values())
            used = sum(each.used_mib or 0 for each in tenants)
            cards.append(CardUsage(uuid=card.uuid, used_mib=used, tenants=tenants))
        metadata = Metadata(
            name=name,
            namespace="gpuslice",
            labels={AGENT_LEASE_LABEL: "true"},
            annotations={USAGE: stored.encode(NodeUsage(cards=tuple(cards)))},
        )
        renewed = self.now - timedelta(seconds=self.ages[name])
        return Lease(metadata, LeaseSpec(name, 600, renewed.isoformat()))

    def lists(self):
        return {
            "nodes": list(self.nodes.values()),
            "pods": self.pods,
            "leases": [self.lease(name) for name in self.ages],
            "resourcequotas": self.quotas,
            "namespaces": self.namespaces,
            "poddisruptionbudgets": self.budgets,
            "priorityclasses": self.classes,
            **{
                plural: [each for each in self.dra if each["kind"] == kind]
                for plural, (version, kind) in _KINDS.items()
                if version == "resource.k8s.io/v1"
            },
        }

    def save(self, folder):
        items = [
            {"apiVersion": _KINDS[kind][0], "kind": _KINDS[kind][1], **msgspec.to_builtins(item)}
            for kind, items in self.lists().items()
            for item in items
        ]
        path = folder / "dump.json"
        path.write_text(json.dumps({"kind": "List", "items": items}))
        return path

    def view(self, folder, patience=600):
        async def look():
            async with open_source(Origin(files=[self.save(folder)])) as source:
                return await Viewer(source, patience).view()

        return asyncio.run(look())
