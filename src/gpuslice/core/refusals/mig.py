"""The parts of a refusal that are about MIG instances."""

from collections.abc import Sequence

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.grants import Grant
from gpuslice.core.model.mig import Instance
from gpuslice.core.model.requests import Request
from gpuslice.core.placing.fit import Misfit
from gpuslice.core.refusals.told import Told, naming

Miss = tuple[NodeState, CardState, Misfit]


def at_once(state: CardState, grants: Sequence[Grant]) -> int:
    """How many of these grants, which each fit alone, the card could give together."""
    to_make = [grant.mig.profile for grant in grants if grant.mig and grant.mig.to_be_made]
    most = [profile.most for profile in state.card.profiles if profile.name in to_make]
    return len(grants) - len(to_make) + min([len(to_make), *most])


def about_instances(request: Request, misses: Sequence[Miss]) -> Told | None:
    def described(each: Instance) -> str:
        compute = f", {each.compute}% compute" if request.compute else ""
        return f"{each.profile} ({each.memory_mib} MiB{compute})"

    for node, state, why in misses:
        if why is Misfit.INSTANCES_UNKNOWN:
            unknown = f"Nothing says which instance {state.unknown_owner} has on {node.name}."
            return naming(unknown, node.name, state.card.index)
    sized_out = [
        miss for miss in misses if miss[2] in (Misfit.NO_SUCH_INSTANCE, Misfit.INSTANCES_TAKEN)
    ]
    if any(why is Misfit.INSTANCES_TAKEN for _, _, why in sized_out):
        free = [(each, node, state) for node, state, _ in sized_out for each in state.offered]
        if not free:
            return Told("No instance is free.")
        best, node, state = max(free, key=lambda entry: _size(entry[0]))
        where = f"{node.name}, card {state.card.index}"
        largest = f"The largest that is free is {described(best)}, on {where}."
        return naming(largest, node.name, state.card.index)
    offered = (each for _, state, _ in sized_out for each in CardState(state.card).offered)
    kinds = list(dict.fromkeys(map(described, sorted(offered, key=_size, reverse=True))))
    return Told(f"The instances here are {', '.join(kinds[:8])}.") if kinds else None


def _size(instance: Instance) -> tuple[int, int]:
    return instance.memory_mib, instance.compute
