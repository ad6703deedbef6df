"""Which objects stand for the same pods, as in the output of `kubectl get all`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuslice.offline.workloads.kinds import WORKLOADS
from gpuslice.offline.workloads.templates import Workload

# Where the files lack an owner of this kind, its name still tells who made it.
_MADE_BY = {
    "ReplicaSet": (re.compile(r"(.+)-[b-df-hj-np-tv-xz24-9]{6,10}"), ("Deployment", "Rollout")),
    "Job": (re.compile(r"(.+)-[0-9]{8,}"), ("CronJob",)),
}
# These can own anything that they start, and their templates stand only for this kind.
_STANDS_ONLY_FOR = {"Pod": "StatefulSet", "Workflow": "Pod"}
_MOST_GENERATIONS = 12


def counted_once(objects: Sequence[Workload]) -> list[Workload]:
    """Less those for whose pods another object stands, which as a rule is the topmost owner."""
    if not any(each.metadata.owner_references for each in objects):
        return list(objects)
    by_name = defaultdict(list)
    for each in objects:
        by_name[each.namespace, each.short_kind, each.metadata.name].append(each)

    def owner_of(child: Workload) -> Workload | None:
        for owner in (each for each in child.metadata.owner_references if each.controller):
            if _STANDS_ONLY_FOR.get(owner.kind, child.short_kind) != child.short_kind:
                continue
            for each in by_name.get((child.namespace, owner.kind, owner.name), ()):
                if not (owner.uid and each.metadata.uid) or owner.uid == each.metadata.uid:
                    return each
            pattern, kinds = _MADE_BY.get(owner.kind, (None, ()))
            if pattern and (found := pattern.fullmatch(owner.name)):
                for kind in kinds:
                    for each in by_name.get((child.namespace, kind, found[1]), ()):
                        return each
        return None

    def ancestors(child: Workload) -> Iterator[Workload]:
        line = [child]
        while (owner := owner_of(line[-1])) and len(line) < _MOST_GENERATIONS:
            if owner in line:
                return iter(())
            line.append(owner)
        return (each for each in line[1:] if each.kind in WORKLOADS)

    above = {each: list(ancestors(each)) for each in objects}
    # A runtime or a webhook may have given the pods a request that their owner does not show.
    outdone = {
        owner for each in objects if each.requests for owner in above[each] if not owner.requests
    }
    return [each for each in objects if each not in outdone and outdone.issuperset(above[each])]
