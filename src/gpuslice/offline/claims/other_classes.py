"""Claims for NVIDIA's and HAMi's classes, which a plan reads as if they were for ours."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuslice.cluster.state import ClusterState
from gpuslice.dialects import native
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.dialects.dra.devices import COMPUTE, MEMORY
from gpuslice.dialects.dra.specs import NVIDIA_CLASSES, class_names, served_class
from gpuslice.kube.claims import (
    DRIVER,
    HAMI_DRIVER,
    NVIDIA_DRIVER,
    CapacityRequests,
    Cel,
    ClaimSpec,
    DeviceClass,
    DeviceRequest,
    ResourceClaim,
    ResourceClaimTemplate,
    Selector,
)
from gpuslice.kube.objects import Metadata, Pod

_ALL_CORES = "100"  # what HAMi's driver gives a request that names none


class WrittenClasses:
    """The classes that each claim and template names, before any is put in our terms."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], list[str]] = {}
        self._served: set[str] = set()  # the classes whose objects select our driver

    def claim(self, found: ResourceClaim) -> ResourceClaim:
        if not self._note("ResourceClaim", found.metadata, found.spec):
            return found
        return replace(found, metadata=_plain(found.metadata), spec=_from_hami(found.spec))

    def template(self, found: ResourceClaimTemplate) -> ResourceClaimTemplate:
        if not self._note("ResourceClaimTemplate", found.metadata, found.spec.spec):
            return found
        inner = replace(found.spec, metadata=Metadata(), spec=_from_hami(found.spec.spec))
        return replace(found, metadata=_plain(found.metadata), spec=inner)

    def see_class(self, found: DeviceClass) -> None:
        if served_class(found.metadata.name, found, serves_nvidia=False):
            self._served.add(found.metadata.name)

    def left_to(self, pod: Pod, cluster: ClusterState) -> str | None:
        """The driver that keeps the pod, in a cluster where our agents have the other nodes."""
        if cluster.kubelets and pod.spec.resource_claims:
            for name in (name for _, names in self._of(pod) for name in names or ()):
                is_nvidias = name in NVIDIA_CLASSES and name not in self._served
                if name == HAMI_DRIVER or (is_nvidias and cluster.slices.has(NVIDIA_DRIVER)):
                    return NVIDIA_DRIVER if is_nvidias else HAMI_DRIVER
        return None

    def remarks(self, pod: Pod) -> Iterator[str]:
        """What a plan assumes of the pod's claims. Each has `{}` in the place of the pods."""
        for source, names in self._of(pod):
            if names is None:
                yield f"the {source} of {{}} is in neither the cluster nor the manifests"
            for name in (name for name in names or () if name not in (DRIVER, *self._served)):
                if name == HAMI_DRIVER:
                    yield (
                        f"the claims of {{}} are planned as if for the class {DRIVER}, with "
                        f"{COMPUTE} for cores; gpuslice does not serve {name}"
                    )
                elif name in NVIDIA_CLASSES:
                    yield (
                        f"the claims of {{}} are planned as if gpuslice serves the class {name}, "
                        "as it does with scheduler.nvidiaClasses"
                    )
                else:
                    yield f"the class {name} is not known as gpuslice's, so {{}} gets no card by it"

    def _of(self, pod: Pod) -> Iterator[tuple[str, list[str] | None]]:
        made = pod.claim_names()
        for each in pod.spec.resource_claims:
            if each.name == native.DELIVERY_CLAIM and delivery_claim(pod):
                continue
            source = f"ResourceClaim {made[each.name]}"
            if each.resource_claim_template_name and (pod.namespace, source) not in self._names:
                source = f"ResourceClaimTemplate {each.resource_claim_template_name}"
            yield source, self._names.get((pod.namespace, source))

    def _note(self, kind: str, metadata: Metadata, spec: ClaimSpec) -> bool:
        """Returns whether it is HAMi's."""
        names = list(dict.fromkeys(class_names(spec)))
        self._names[metadata.namespace or "default", f"{kind} {metadata.name}"] = names
        return HAMI_DRIVER in names


def _plain(metadata: Metadata) -> Metadata:
    """Without its last applied form, beside which a capacity left out here would look dropped."""
    return replace(metadata, annotations={})


def _from_hami(spec: ClaimSpec) -> ClaimSpec:
    constraints = [
        replace(each, match_attribute=each.match_attribute.replace(HAMI_DRIVER, DRIVER))
        for each in spec.devices.constraints
    ]
    requests = list(map(_request_from_hami, spec.devices.requests))
    return ClaimSpec(replace(spec.devices, requests=requests, constraints=constraints))


def _request_from_hami(request: DeviceRequest) -> DeviceRequest:
    if (exact := request.exactly) is None or exact.device_class_name != HAMI_DRIVER:
        return request
    asked = exact.capacity.requests if exact.capacity else {}
    amounts = {key.removeprefix(f"{HAMI_DRIVER}/"): value for key, value in asked.items()}
    cores = amounts.pop("cores", _ALL_CORES)
    if MEMORY in amounts:  # or else it takes all of that, and so the card
        amounts[COMPUTE] = cores
    texts = (each.cel.expression for each in exact.selectors)
    selectors = [
        Selector(Cel(text.replace(HAMI_DRIVER, DRIVER).replace("hami-gpu", "gpu")))
        for text in texts
    ]
    capacity = CapacityRequests(amounts)
    ours = replace(exact, device_class_name=DRIVER, selectors=selectors, capacity=capacity)
    return replace(request, exactly=ours)
