"""Which pods are idle as a whole: in every container, on every card and in every claim."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpuslice.agent.grants.tenants import Tenants
from gpuslice.core.model.usage import TenantUsage
from gpuslice.kube.objects import Pod

_Uses = dict[tuple[str, str], TenantUsage]  # by container and card


def is_up(pod: Pod) -> bool:
    """Whether it has started, and none of its containers waits to start or to restart."""
    if pod.status.phase != "Running":
        return False
    statuses = pod.status.init_container_statuses + pod.status.container_statuses
    return all(each.state.running or each.state.terminated for each in statuses)


def idle_pods(tenants: Tenants, by_card: Mapping[str, Sequence[TenantUsage]]) -> dict[str, int]:
    """For how many seconds each has been idle, by its UID."""
    if not any(each.idle for on_card in by_card.values() for each in on_card):
        return {}
    uses: dict[str, _Uses] = defaultdict(dict)
    for uuid, on_card in by_card.items():
        for each in on_card:
            uses[each.uid][each.container, uuid] = each
    seconds: dict[str, list[int]] = defaultdict(list)
    at_work = set()
    for uid, record in tenants.records.items():
        own, pods = uses[uid], [pod.metadata.uid for pod in tenants.pods_of(record)]
        # It may also be on a card that it was not given.
        places = {(g.container, g.uuid) for g in record.grants}
        places |= {place for place, each in own.items() if each.used_mib}
        if all(place in own and own[place].idle for place in places):
            for pod in pods:
                seconds[pod] += [own[place].idle_seconds or 0 for place in places]
        else:
            at_work.update(pods)
    return {pod: min(each) for pod, each in sorted(seconds.items()) if each and pod not in at_work}
