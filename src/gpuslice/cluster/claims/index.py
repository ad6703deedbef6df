"""The cluster's ResourceClaims, their templates and classes, and the pods that use them.

`resolved` writes what a pending pod's claims ask for on a copy of the pod. From there on it is
read like a pod with limits.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from gpuslice.cluster.claims.sharers import Turn, turn_of
from gpuslice.cluster.claims.users import ByName, Name, Users, own_claims
from gpuslice.core.model.errors import InputError
from gpuslice.dialects import gangs, native
from gpuslice.dialects.dra import specs
from gpuslice.dialects.dra.uses import claimed_by
from gpuslice.dialects.pods import FOREIGN_PREFIXES, asks_with_limits
from gpuslice.files import stored
from gpuslice.kube.annotations import CLAIMED, Claimed
from gpuslice.kube.claims import (
    GPU_DRIVERS,
    ClaimSpec,
    DeviceClass,
    ResourceClaim,
    ResourceClaimTemplate,
)
from gpuslice.kube.objects import Metadata, Pod

_GPU_CLASSES = frozenset((*GPU_DRIVERS, *specs.NVIDIA_CLASSES))
_Named = TypeVar("_Named", ResourceClaim, ResourceClaimTemplate)


class _Use(NamedTuple):
    """One of a pod's claims. The spec is the template's until the claim is made."""

    name: str  # the pod's own
    source: str  # such as "ResourceClaim small"
    claim: ResourceClaim | None
    spec: ClaimSpec | None
    sent: tuple[Metadata, ...]


class Claims:
    def __init__(self, serves_nvidia: bool = False) -> None:
        self.serves_nvidia = serves_nvidia
        # False where the cluster has no `resource.k8s.io/v1`, so that no claim is or will be known.
        self.is_served = True
        self.gang_size: Callable[[str], int | None] = lambda _: None  # of a PodGroup, if known
        self._claims: dict[Name, ResourceClaim] = {}
        self._templates: dict[Name, ResourceClaimTemplate] = {}
        self._classes: dict[str, DeviceClass] = {}
        self._users = Users()

    def claim(self, namespace: str, name: str) -> ResourceClaim | None:
        return self._claims.get((namespace, name))

    def see_claim(self, claim: ResourceClaim) -> None:
        self._put(self._claims, self._users.of_claim, _name(claim.metadata), claim)

    def forget_claim(self, claim: ResourceClaim) -> None:
        self._put(self._claims, self._users.of_claim, _name(claim.metadata), None)

    def replace_claims(self, claims: Iterable[ResourceClaim]) -> None:
        self._replace(self._claims, self._users.of_claim, claims)

    def see_template(self, template: ResourceClaimTemplate) -> None:
        self._put(self._templates, self._users.of_template, _name(template.metadata), template)

    def forget_template(self, template: ResourceClaimTemplate) -> None:
        self._put(self._templates, self._users.of_template, _name(template.metadata), None)

    def replace_templates(self, templates: Iterable[ResourceClaimTemplate]) -> None:
        self._replace(self._templates, self._users.of_template, templates)

    def see_class(self, found: DeviceClass) -> None:
        self.replace_classes([*self._classes.values(), found])

    def forget_class(self, found: DeviceClass) -> None:
        name = found.metadata.name
        self.replace_classes([each for key, each in self._classes.items() if key != name])

    def replace_classes(self, classes: Iterable[DeviceClass]) -> None:
        before, self._classes = self._classes, {each.metadata.name: each for each in classes}
        if before != self._classes:
            self._users.note_all()

    def has_class_for_limit(self, pod: Pod) -> bool:
        """Whether a DeviceClass, such as NVIDIA's, has claimed one of the pod's GPU limits."""
        claimed = {each.spec.extended_resource_name for each in self._classes.values()}
        return any(
            name in claimed and name.startswith((native.PREFIX, *FOREIGN_PREFIXES))
            for container, _ in pod.containers()
            for name in container.resources.limits
        )

    def see_pod(self, pod: Pod) -> None:
        """Give it every pod, bound or not and whoever schedules it."""
        if pod.spec.resource_claims:
            self._users.see(pod)

    def forget_pod(self, key: str) -> None:
        self._users.forget(key)

    def keep_only_pods(self, keys: Set[str]) -> None:
        self._users.keep_only(keys)

    def mark_evicted(self, key: str, is_evicted: bool = True) -> None:
        """Counts a pod as terminating before the watch shows that, so that nobody joins it."""
        self._users.mark_evicted(key, is_evicted)

    def users(self, namespace: str, name: str) -> set[str]:
        """The keys of the unfinished pods that use a claim."""
        return set(self._users.of_claim.get((namespace, name), ()))

    def take_changed(self) -> list[Pod]:
        """The pending pods, as last seen, for which `resolved` may now say something else."""
        return self._users.take_changed()

    def ours(self, pod: Pod) -> dict[str, ResourceClaim | None]:
        """Its claims for cards, by its own names. None stands for one that is not made yet."""
        return {use.name: use.claim for use in self._uses(pod) if self.is_ours(use.spec)}

    def has_unknown(self, pod: Pod) -> bool:
        """Whether it has a claim of which we cannot tell yet whether it is for cards."""
        return any(self._unknown(use) for use in self._uses(pod) if not self.is_ours(use.spec))

    def missing_class(self, spec: ClaimSpec) -> str | None:
        # With no class at all, we are reading files that leave the classes out.
        missing = (name for name in specs.class_names(spec) if name not in self._classes)
        return next(missing, None) if self._classes else None

    def is_ours(self, spec: ClaimSpec | None) -> bool:
        return spec is not None and bool(self._served(spec))

    def is_for_cards(self, spec: ClaimSpec) -> bool:
        """Whether it is for a class of any GPU driver, ours or another's."""
        return any(
            name in _GPU_CLASSES
            or any(driver in each.cel.expression for each in selectors for driver in GPU_DRIVERS)
            for name in specs.class_names(spec)
            for selectors in [self._classes[name].spec.selectors if name in self._classes else ()]
        )

    def flaw_of(self, spec: ClaimSpec) -> str:
        """Why a spec for cards cannot be served. Empty if it can, or is another driver's."""
        try:
            if served := self._served(spec):
                specs.read_spec(spec, served)
        except InputError as error:
            return str(error)
        return ""

    def resolved(self, pod: Pod) -> Pod:
        """A pending pod that asks by claim, with `Claimed` on it. Any other pod is left alone."""
        annotations = pod.metadata.annotations
        if pod.spec.node_name or not (pod.spec.resource_claims or CLAIMED in annotations):
            return pod
        try:
            claimed = self._claimed(pod)
        except InputError as error:
            claimed = Claimed(uid=pod.metadata.uid, flaw=str(error))
        if claimed is None and CLAIMED not in annotations:
            return pod
        annotations = {key: value for key, value in annotations.items() if key != CLAIMED}
        if claimed is not None:
            annotations[CLAIMED] = stored.encode(claimed)
        return replace(pod, metadata=replace(pod.metadata, annotations=annotations))

    def _claimed(self, pod: Pod) -> Claimed | None:
        uses, uid = list(self._uses(pod)), pod.metadata.uid
        ours = [use for use in uses if self.is_ours(use.spec)]
        unknown = next(filter(None, (self._unknown(use) for use in uses if use not in ours)), "")
        if not (ours or unknown):
            return None
        if asks_with_limits(pod):
            if not ours:  # so the rest should be other drivers', which kube-scheduler waits for
                return None
            raise InputError("it asks for cards with limits and with a claim; keep one way")
        claimed = claimed_by(pod, {use.name: self._read(use) for use in ours})
        if unknown:
            return Claimed(uid=uid, awaits=unknown)
        turns = self._turns(pod, ours)
        if awaits := next((turn.awaits for turn in turns.values() if turn.awaits), ""):
            return Claimed(uid=uid, awaits=awaits)
        nodes = {turn.joins: source for source, turn in turns.items()}
        if len(nodes) > 1:
            node = max(nodes)
            raise InputError(
                f"it shares the {nodes.pop(node)}, which another pod has on {node}, so it cannot "
                f"have the {min(nodes.values())} too; give all pods of a claim the same claims"
            )
        (joins,) = nodes
        return Claimed(uid=uid, joins=joins) if joins else claimed

    def _turns(self, pod: Pod, ours: list[_Use]) -> dict[str, Turn]:
        own, turns = self._users.sharer(pod), {}
        for use in ours:
            if use.claim is None:
                turns[use.source] = Turn()
                continue
            if use.source in turns:
                raise InputError(f"it lists the {use.source} twice; list it once")
            company = self._users.company(_name(use.claim.metadata), own.key)
            turns[use.source] = turn_of(own, company, use.claim)
            if (fellow := company.fellow_of(own)) and self._needs_fellows(pod):
                raise InputError(
                    f"it shares the {use.source} with pod {fellow} of its gang, and the "
                    "pods of one claim cannot be placed at once; give each a claim from a template"
                )
        return turns

    def _needs_fellows(self, pod: Pod) -> bool:
        """Volcano and KAI put every pod in a group, mostly of size 1."""
        link = gangs.link_of(pod)
        assert link is not None
        size = self.gang_size(link.name) if link.kind else gangs.stated_size(pod, link)
        return (size or 0) > 1

    def _read(self, use: _Use) -> specs.Reading:
        assert use.spec is not None
        try:
            specs.check_capacity_kept(use.spec, *use.sent)
            return specs.read_spec(use.spec, self._served(use.spec))
        except InputError as error:
            raise InputError(f"{use.source}: {error}") from error

    def _served(self, spec: ClaimSpec) -> dict[str, specs.Class]:
        return {
            name: served
            for name in specs.class_names(spec)
            if (served := specs.served_class(name, self._classes.get(name), self.serves_nvidia))
        }

    def _unknown(self, use: _Use) -> str:
        """What must appear before we can tell whether the claim is for cards."""
        if not self.is_served:
            return ""
        if use.spec is None:
            return f"its {use.source} does not exist"
        if missing := self.missing_class(use.spec):
            return f"the DeviceClass {missing} of its {use.source} does not exist"
        return ""

    def _uses(self, pod: Pod) -> Iterator[_Use]:
        for each, name in own_claims(pod):
            claim = self._claims.get((pod.namespace, name))
            template_name = each.resource_claim_template_name
            template = self._templates.get((pod.namespace, template_name))
            sent = (template.metadata, template.spec.metadata) if template else ()
            if claim is not None:
                source = f"ResourceClaim {name}"
                yield _Use(each.name, source, claim, claim.spec, (claim.metadata, *sent))
            elif template_name:
                source = f"ResourceClaimTemplate {template_name}"
                yield _Use(each.name, source, None, template.spec.spec if template else None, sent)
            else:
                yield _Use(each.name, f"ResourceClaim {name}", None, None, ())

    def _put(
        self, known: dict[Name, _Named], users: ByName, name: Name, found: _Named | None
    ) -> None:
        if known.pop(name, None) != found:
            self._users.note(users.get(name, ()))
        if found is not None:
            known[name] = found
        if users is self._users.of_claim:
            reserved = found.status.reserved_for if isinstance(found, ResourceClaim) else ()
            self._users.see_reserved(name, reserved)

    def _replace(self, known: dict[Name, _Named], users: ByName, listed: Iterable[_Named]) -> None:
        by_name = {_name(each.metadata): each for each in listed}
        for name in known.keys() | by_name.keys():
            self._put(known, users, name, by_name.get(name))


def _name(metadata: Metadata) -> Name:
    return metadata.namespace or "default", metadata.name
