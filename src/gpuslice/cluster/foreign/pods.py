"""What a pod that another system placed claims, by its limits and that system's record."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.foreign import koordinator
from gpuslice.cluster.foreign.hami import ALLOCATED, ALLOCATED_AT_FIRST
from gpuslice.cluster.foreign.records import READERS, Claim, kai_cards
from gpuslice.cluster.holdings import takes_slots
from gpuslice.cluster.quotas import traits
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import Role
from gpuslice.core.model.units import is_zero
from gpuslice.dialects import hami, kai, nvidia
from gpuslice.dialects.opt_in import volcano
from gpuslice.dialects.pods import dialect_of, foreign_limits
from gpuslice.kube.objects import Metadata, Pod

_RESERVED_CARD = "run.ai/reserve_for_gpu_index"
# These place a pod without a card unless its limits ask for one, whatever its annotations say.
_PLAIN_SCHEDULERS = ("default-scheduler", "gpuslice")
# Alone, these get no card from their systems, so the pod may be on any node.
_GET_NO_CARD = frozenset({hami.PRIORITY, volcano.CORES, volcano.PERCENT})


class ForeignPod(Struct, frozen=True, kw_only=True):
    owner: str
    namespace: str
    traits: frozenset[str]
    system: str
    resources: frozenset[str]
    claims: tuple[Claim, ...] = ()
    # KAI's reservation pod claims nothing, and says which card a group is.
    reserves: tuple[str, str] | None = None
    unreadable: str | None = None
    carried_by: str | None = None  # the pod on which a ResourceClaim that it shares is booked


def foreign_pod(pod: Pod) -> ForeignPod | None:
    """The claims of a pod that another system placed. None if it is ours, unbound or cardless."""
    if not pod.spec.node_name or pod.finished or takes_slots(pod):
        return None
    resources = frozenset(key for key, value in foreign_limits(pod).items() if not is_zero(value))
    system = _system(pod, resources - _GET_NO_CARD)
    if system is None:
        return None
    found = ForeignPod(
        owner=pod.full_name,
        namespace=pod.namespace,
        traits=traits(pod),
        system=system,
        resources=resources,
    )
    if _reserves(pod, system):
        group = pod.metadata.labels.get(kai.GROUP_LABEL, "")
        card = pod.metadata.annotations.get(_RESERVED_CARD, "")
        return replace(found, system="kai", reserves=(group, card))
    try:
        claims = list(READERS[system](pod))
    except InputError as error:
        return replace(found, unreadable=str(error), claims=_by_limits_alone(pod, system))
    if not claims:
        return replace(found, unreadable="nothing says how much of a card it has")
    return replace(found, claims=tuple(_without_idle_init_containers(pod, system, claims)))


def _reserves(pod: Pod, system: str) -> bool:
    """Whether it is KAI's reservation pod: by name too, since their namespace can be changed."""
    named = pod.name.startswith("gpu-reservation-") and kai.GROUP_LABEL in pod.metadata.labels
    return system == "nvidia" and (named or kai.is_reservation(pod))


def _by_limits_alone(pod: Pod, system: str) -> tuple[Claim, ...]:
    """The pod's claims without its garbled record, so that it still counts against a quota."""
    try:
        return tuple(READERS[system](replace(pod, metadata=Metadata())))
    except InputError:
        return ()


def _without_idle_init_containers(pod: Pod, system: str, claims: list[Claim]) -> Iterator[Claim]:
    """Drops init containers' claims on unknown cards once the pod runs, or if they can borrow one:
    NVIDIA's plugin gives an init container the app containers' cards first."""
    lent = sum(claim.request.role is Role.APP for claim in claims) if system == "nvidia" else 0
    seen: Counter[str] = Counter()
    for claim in claims:
        if claim.request.role is Role.INIT and claim.card is None and claim.index is None:
            seen[claim.request.container] += 1
            if seen[claim.request.container] <= lent or pod.status.phase == "Running":
                continue
        yield claim


def _system(pod: Pod, resources: frozenset[str]) -> str | None:
    annotated = bool(resources) or pod.spec.scheduler_name not in _PLAIN_SCHEDULERS
    if annotated and ALLOCATED in pod.metadata.annotations:
        return "hami"
    if resources and ALLOCATED_AT_FIRST in pod.metadata.annotations:
        return "hami"
    if kai.asks_for_share(pod) and (annotated or kai_cards(pod, kai.sharing_container(pod))):
        return "kai"
    if nvidia.GPU in resources and koordinator.has_allocation(pod):
        return "koordinator"
    spoken = {dialect.name for dialect in map(dialect_of, resources) if dialect}
    return next((name for name in READERS if name in spoken), None)
