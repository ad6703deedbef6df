"""What a snapshot lacks of Dynamic Resource Allocation, and how to get it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuslice.cluster.foreign.slices import OTHER_DRIVERS
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.kube import claims
from gpuslice.kube.objects import Pod
from gpuslice.offline.claims.documents import DraObject

if TYPE_CHECKING:  # it is slow to import, and reading a file does not need it
    from gpuslice.kube.api import ApiError

_FORBIDDEN, _NOT_FOUND = 403, 404
_RESOURCES = "resourceclaims,resourceclaimtemplates,deviceclasses,resourceslices"


class Collection(NamedTuple):
    path: str
    shape: type[Any]
    label_selector: str = ""
    is_audited: bool = True

    @property
    def selector(self) -> dict[str, str]:
        return {"labelSelector": self.label_selector} if self.label_selector else {}


COLLECTIONS = (
    # There is a delivery claim for every pod with limits, and it says nothing that its pod lacks.
    Collection(claims.CLAIMS, claims.ResourceClaim, f"!{claims.DELIVERY_LABEL}"),
    Collection(claims.SLICES, claims.ResourceSlice),
    Collection(claims.TEMPLATES, claims.ResourceClaimTemplate, is_audited=False),
    Collection(claims.CLASSES, claims.DeviceClass, is_audited=False),
)


def has_own_claims(pod: Pod) -> bool:
    """Whether it has a claim other than the one that delivers the cards of its limits."""
    return len(pod.spec.resource_claims) > (delivery_claim(pod) is not None)


def is_refusal(error: "ApiError") -> bool:
    """The user may not list the collection, or the cluster is too old to have it."""
    return error.status in (_FORBIDDEN, _NOT_FOUND)


@dataclass
class Gaps:
    """It is silent about a cluster in which nothing uses claims."""

    is_live: bool = False
    _failures: dict[type[Any], "ApiError"] = field(default_factory=dict)
    _seen: set[type[Any]] = field(default_factory=set)
    _user: str = ""  # some pod with a claim of its own
    _needs_slices: bool = False

    def see(self, found: DraObject) -> None:
        self._seen.add(type(found))
        if isinstance(found, claims.ResourceClaim) and (allocation := found.status.allocation):
            self._needs_slices |= any(e.driver in OTHER_DRIVERS for e in allocation.devices.results)

    def see_pod(self, pod: Pod) -> None:
        if (
            pod.spec.resource_claims and has_own_claims(pod)
        ) or pod.status.extended_resource_claim_status:
            self._user = self._user or pod.full_name

    def fail(self, collection: Collection, error: "ApiError") -> None:
        self._failures[collection.shape] = error

    def notes(self, has_cards: bool) -> Iterator[str]:
        for shape, error in self._failures.items():
            may_hide_cards = shape is claims.ResourceSlice and error.status != _NOT_FOUND
            if self._user or (may_hide_cards and not has_cards):
                why = str(error)
                if error.status == _NOT_FOUND:
                    why = f"the cluster does not serve {claims.API_VERSION}"
                elif error.status == _FORBIDDEN:
                    why += "; ask for the role gpuslice-viewer"
                yield f"not all claims and slices are read, since {why}"
                return
        if self.is_live:
            return
        if self._user and claims.ResourceClaim not in self._seen:
            yield (
                f"the snapshot has no ResourceClaims, and pod {self._user} uses one; add "
                f"{_RESOURCES} to `kubectl get nodes,pods -A -o json`"
            )
        elif self._needs_slices and claims.ResourceSlice not in self._seen:
            yield (
                "the snapshot has no ResourceSlices, which say what cards its claims have; add "
                "resourceslices to `kubectl get nodes,pods,resourceclaims -A -o json`"
            )
