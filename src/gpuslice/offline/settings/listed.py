"""What a live cluster is asked for beside nodes and pods. A user may lack the right to each."""

from typing import Any, NamedTuple

from gpuslice.kube import api
from gpuslice.kube.objects import DisruptionBudget, Namespace, PriorityClass, ResourceQuota
from gpuslice.offline.cluster import Cluster


class Listed(NamedTuple):
    path: str
    shape: type[Any]
    without: str  # what follows if it cannot be listed

    def do_without(self, cluster: Cluster, error: api.ApiError) -> str | None:
        """A note on that, unless it matters only to new pods: then the cluster's notes have it."""
        note = f"{self.without}, since {error}"
        if self.shape is not PriorityClass:
            return note
        cluster.priorities.unlisted = note
        return None


LISTED = (
    Listed(api.QUOTAS, ResourceQuota, "quotas are not counted"),
    Listed(api.BUDGETS, DisruptionBudget, "disruption budgets are not counted"),
    Listed(api.NAMESPACES, Namespace, "namespaces' labels are not known"),
    Listed(api.PRIORITY_CLASSES, PriorityClass, "a PriorityClass that no pod has counts as 0"),
)
