"""The nodes from which a pod's volumes can be reached."""

from collections.abc import Callable, Iterable, Mapping
from typing import Self

from msgspec import Struct, field

from gpuslice.kube.api import Api
from gpuslice.kube.objects import Metadata, NodeSelector, Pod
from gpuslice.kube.selectors import selects_node

Reaches = Callable[[str, Mapping[str, str]], bool]  # given a node's name and labels

# Older volumes have these labels in the place of a node affinity.
_ZONE_LABELS = tuple(
    f"{prefix}.kubernetes.io/{name}"
    for prefix in ("topology", "failure-domain.beta")
    for name in ("zone", "region")
)


class _Affinity(Struct):
    required: NodeSelector | None = None


class _VolumeSpec(Struct, rename="camel"):
    node_affinity: _Affinity | None = None
    host_path: dict[str, str] | None = None


class PersistentVolume(Struct):
    metadata: Metadata
    spec: _VolumeSpec = field(default_factory=_VolumeSpec)

    def is_reached_from(self, node: str, labels: Mapping[str, str]) -> bool:
        required = self.spec.node_affinity and self.spec.node_affinity.required
        zones = ((key, self.metadata.labels.get(key)) for key in _ZONE_LABELS)
        return (not required or selects_node(required, node, labels)) and all(
            labels.get(key) in names.split("__") for key, names in zones if names
        )


class _ClaimSpec(Struct, rename="camel"):
    volume_name: str = ""


class PersistentVolumeClaim(Struct):
    metadata: Metadata
    spec: _ClaimSpec = field(default_factory=_ClaimSpec)


KINDS: dict[str, type[PersistentVolume | PersistentVolumeClaim]] = {
    "PersistentVolume": PersistentVolume,
    "PersistentVolumeClaim": PersistentVolumeClaim,
}


class Volumes:
    def __init__(self, found: Iterable[PersistentVolume | PersistentVolumeClaim] = ()) -> None:
        self._volumes: dict[str, PersistentVolume] = {}
        self._bound: dict[tuple[str, str], str] = {}  # by a claim's namespace and name
        for each in found:
            self.see(each)

    @classmethod
    async def listed(cls, api: Api, pods: Iterable[Pod]) -> Self:
        """Those that these pods may have. Raises ApiError."""
        if not any(pod.has_volume_claims for pod in pods):
            return cls()
        claims, _ = await api.list("/api/v1/persistentvolumeclaims", PersistentVolumeClaim)
        volumes, _ = await api.list("/api/v1/persistentvolumes", PersistentVolume)
        return cls([*claims, *volumes])

    def see(self, found: PersistentVolume | PersistentVolumeClaim) -> None:
        named = found.metadata
        if isinstance(found, PersistentVolume):
            self._volumes[named.name] = found
        else:
            self._bound[named.namespace or "default", named.name] = found.spec.volume_name

    def reach_of(self, pod: Pod) -> list[Reaches]:
        """A running pod keeps to its node if its data is there, or if that cannot be told."""
        found: list[Reaches] = []
        is_local = False
        for each in pod.spec.volumes:
            is_local |= bool(each.host_path or each.ephemeral)
            if isinstance(claim := each.persistent_volume_claim, dict):
                name = self._bound.get((pod.namespace, str(claim.get("claimName"))), "")
                volume = self._volumes.get(name)
                is_local |= volume is None or volume.spec.host_path is not None
                found += [volume.is_reached_from] if volume else []
        home = pod.spec.node_name
        return [lambda node, _: node == home] if is_local and home else found
