"""Why a pod has no place, in words and numbers. Called only after placement has failed."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.ledger.states import NodeState
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.grants import charge, grant_for, possible_grants
from gpuslice.core.model.quotas import Allowance, Charge
from gpuslice.core.model.requests import Numa, PodRequest, Request, Role, peak_cpus
from gpuslice.core.model.units import counted
from gpuslice.core.placing.alignment import pinning
from gpuslice.core.placing.fit import Misfit
from gpuslice.core.placing.policies import BestFit, FirstFit, LeastCharge
from gpuslice.core.refusals.mig import Miss, about_instances
from gpuslice.core.refusals.scan import Cards, Closed, Scan, Survey
from gpuslice.core.refusals.told import Told, joined, naming

_OUT_OF_USE = (Misfit.FAULT, Misfit.CORDONED)
_NEVER = (
    *(Misfit.MODEL, Misfit.EXCLUDED, Misfit.UNSELECTED, Misfit.UNKNOWN_SIZE),
    *(Misfit.MIG, Misfit.NO_MIG, Misfit.NO_SUCH_INSTANCE),
)


def explain(
    subject: str,
    pod: PodRequest,
    nodes: Sequence[NodeState],
    skipped: Mapping[str, int] | None = None,
) -> str:
    """Why the pod fits none of `nodes`. `skipped` counts others, by a phrase such as "cordoned"."""
    return in_words(subject, pod, diagnose(pod, Scan(pod, nodes)), skipped).text


class Diagnosis(Struct, frozen=True):
    """The parts of a refusal."""

    nearest: Told  # how close the pod comes to a place
    cards: Counter[Misfit]
    closed: Closed
    over_quota: bool = False


def diagnose(pod: PodRequest, survey: Survey) -> Diagnosis:
    pod = replace(pod, policy=None, card_policy=None)
    closed = survey.closed()
    if not closed.open_nodes:
        return Diagnosis(Told(""), Counter(), closed)
    if sentences := _about_quota(pod, survey):
        return Diagnosis(joined(*sentences), Counter(), closed, over_quota=True)
    if about_cpus := _about_cpus(pod, survey):
        return Diagnosis(about_cpus, Counter(), closed)
    return Diagnosis(*_about_cards(pod, survey, closed), closed)


def in_words(
    subject: str, pod: PodRequest, found: Diagnosis, skipped: Mapping[str, int] | None
) -> Told:
    sentences: list[str | Told] = [f"{subject} wants {wish(pod)}.", found.nearest]
    if tally := found.cards.most_common():
        parts = ", ".join(f"{number} {why.value}" for why, number in tally)
        sentences.append(f"Of {counted(found.closed.open_cards, 'card')}: {parts}.")
    sentences += about_closed_nodes(pod, found.closed)
    if skipped:
        left_out = ", ".join(f"{counted(n, 'node')} {why}" for why, n in skipped.items())
        sentences.append(f"Left out: {left_out}.")
    elif not found.closed.nodes:
        sentences.append("There are no nodes.")
    return joined(*sentences)


def wish(pod: PodRequest) -> str:
    if not pod.requests:
        return "no GPU"
    if len(pod.requests) == 1:
        return pod.requests[0].describe()
    return ", and ".join(f"{each.describe()} for {each.container}" for each in pod.requests)


def about_closed_nodes(pod: PodRequest, closed: Closed) -> list[str | Told]:
    sentences: list[str | Told] = []
    if (short := closed.cpu).nodes:
        sentences.append(
            f"It needs {pod.cpu_milli}m CPU, more than the {short.most_free}m at most free on "
            f"{counted(short.nodes, 'node')}."
        )
    if (short := closed.host_memory).nodes:
        sentences.append(
            f"It needs {pod.host_memory_mib} MiB of host memory, more than the {short.most_free} "
            f"MiB at most free on {counted(short.nodes, 'node')}."
        )
    if pod.requests and (first := closed.first_unsure):
        unsure = (
            f"Nothing is placed on {counted(closed.unsure_nodes, 'node')} where a pod's cards are "
            f"not known ({first.unknown_owners[0]} on {first.name})."
        )
        sentences.append(naming(unsure, first.name))
    return sentences


def _about_quota(pod: PodRequest, survey: Survey) -> list[str]:
    """Sentences on the quota in the way, if the pod would have a place without its quotas."""

    def cost_within(*allowances: Allowance) -> Charge | None:
        if (found := survey.place(replace(pod, allowances=allowances), LeastCharge())) is None:
            return None
        return charge(found.grants, (state.card for state in survey.node(found.node).cards))

    if not pod.allowances or (cost := cost_within()) is None:
        return []
    for allowance in pod.allowances:
        metered = allowance.metered
        describe = metered.describe
        allows = f"{allowance.source} allows {describe(allowance.limit)}"
        if allowance.cannot_measure(cost):
            return [f"{allows}, and the size of the cards that it could have is not known."]
        if not allowance.admits(cost):
            # Well-connected cards come before cheap ones, so ask for less until none will do.
            while (
                less := cost_within(replace(allowance, granted=0, limit=cost.of(metered) - 1))
            ) and not allowance.admits(less):
                cost = less
            granted, more = describe(allowance.granted), describe(cost.of(metered))
            verb = "are" if granted.endswith("s") else "is"
            return [f"{allows}; {granted} {verb} granted, and it needs {more}."]
    return []


def _about_cpus(pod: PodRequest, survey: Survey) -> Told | None:
    """Sentences on exclusive CPUs, if the pod would have a place without CPUs of its own."""
    if not pod.cpu_wishes:
        return None
    unpinned = replace(pod, cpu_wishes=())
    found = survey.place(unpinned, BestFit(), only=lambda node: bool(pinning(node, pod)))
    if found is None or (alignment := survey.node(found.node).alignment) is None:
        return None
    free = ", ".join(
        f"{max(count, 0)} on NUMA node {numa}"
        for numa, count in sorted(alignment.free_cpus.items())
    )
    cpus = counted(peak_cpus(pod.cpu_wishes), "exclusive CPU")
    sentences = [
        f"No NUMA node has room for that and for its {cpus}.",
        f"{found.node} has the cards, and these CPUs free: {free}.",
    ]
    if not alignment.pod_scope and any(
        w.role is Role.INIT and not w.has_cards for w in pod.cpu_wishes
    ):
        sentences.append(
            "kubelet puts its init container's CPUs on the lowest NUMA node, and the rest must "
            "follow; give that container a fraction of a CPU, such as 900m."
        )
    return naming(" ".join(sentences), found.node)


def _about_cards(pod: PodRequest, survey: Survey, closed: Closed) -> tuple[Told, Counter[Misfit]]:
    if not closed.open_cards:
        return Told(f"There is no card on {counted(closed.open_nodes, 'node')}."), Counter()
    for request in pod.requests:
        alone = replace(pod, requests=(request,), allowances=(), cpu_wishes=())
        if survey.place(alone, FirstFit()) is None:
            lead = [f"{request.container} does not fit."] if len(pod.requests) > 1 else []
            cards = survey.cards(request)
            return joined(*lead, *_about_request(request, pod, cards)), cards.tally
    roomiest = survey.roomiest()
    free = ", ".join(str(state.room_mib) for state in roomiest.cards)
    place_for_all = "card" if all(request.together for request in pod.requests) else "node"
    alike = "".join(f", with the same {each.attribute}" for each in pod.filter.alike)
    return joined(
        f"Each container fits alone, but no {place_for_all} has room for them together{alike}.",
        naming(
            f"The cards of the emptiest node ({roomiest.name}) have {free} MiB free.", roomiest.name
        ),
    ), Counter()


def _about_request(request: Request, pod: PodRequest, cards: Cards) -> list[str | Told]:
    misses = cards.misses
    sentences: list[str | Told] = []
    near = [miss for miss in misses if miss[2] not in (*_NEVER, *_OUT_OF_USE)]
    if cards.most_on_a_node:
        sentences.append(_too_few(request, pod, *cards.most_on_a_node))
    elif near and not request.mig:
        node, state, why = max(near, key=lambda miss: miss[1].room_mib)
        nearest = _nearest_miss(request, (node, state, why))
        sentences.append(naming(nearest, node.name, state.card.index))
    elif request.mig and (about := about_instances(request, misses)):
        sentences.append(about)
    elif not near and any(why in (Misfit.MODEL, Misfit.UNSELECTED) for _, _, why in misses):
        models = sorted({state.card.model for _, state, _ in misses})
        sentences.append(f"The models here are {', '.join(models[:8])}.")
    elif not near and any(why is Misfit.MIG for _, _, why in misses):
        sentences.append("A card in MIG mode serves only pods that ask for MIG instances.")
    sentences += _about_selectors(request, pod, misses)
    if sick := [miss for miss in misses if miss[2] is Misfit.FAULT]:
        node, state, _ = max(sick, key=lambda miss: miss[1].room_mib)
        card = state.card
        unhealthy = f"Card {card.index} of {node.name} is unhealthy: {card.fault}."
        sentences.append(naming(unhealthy, node.name, card.index))
    return sentences


def _about_selectors(request: Request, pod: PodRequest, misses: list[Miss]) -> list[Told]:
    """Sentences on a card that the claim could not judge, and on what its cards must share."""
    alike = [each for each in pod.filter.alike if request.container in each.containers]
    sentences = [Told(f"Its cards must have the same {each.attribute}.") for each in alike]
    if (selector := pod.filter.selector_for(request.container)) is None:
        return sentences
    ruled_out = (miss for miss in misses if miss[2] is Misfit.UNSELECTED)
    for node, state, _ in sorted(ruled_out, key=lambda miss: -miss[1].room_mib):
        for grant in possible_grants(request, state.card):
            if error := selector.error(state.card, grant.mig):
                where = f"card {state.card.index} of {node.name}"
                fails = f"A selector of its claim fails on {where}: {error}."
                return [*sentences, naming(fails, node.name, state.card.index)]
    return sentences


def _too_few(request: Request, pod: PodRequest, node: str, most: int) -> Told:
    things = "instances" if request.mig else "cards"
    if most < request.cards:
        return naming(f"The most such {things} on one node is {most} ({node}).", node)
    if pod.numa is Numa.STRICT:
        split = f"{node} has {most} such {things}, but not {request.cards} on one NUMA node."
        return naming(split, node)
    return Told(f"No node's cards can have {request.cards} such {things} at once.")


def _nearest_miss(request: Request, miss: Miss) -> str:
    node, state, why = miss
    where = f"{node.name}, card {state.card.index}"
    taken = state.taken
    if state.free_mib is None and why in (Misfit.SHARED, Misfit.TAKEN_WHOLE):
        return f"The nearest card is of unknown size, and is in use ({where})."
    if why is Misfit.COMPUTE:
        left = FULL_COMPUTE - taken.compute
        return f"The card with most memory free has {left}% compute free ({where})."
    if why is Misfit.TENANTS:
        return (
            f"The card with most memory free has {taken.tenants} of "
            f"{state.card.max_tenants} tenants ({where})."
        )
    if why is Misfit.UNMANAGED:
        return (
            f"The emptiest card has {state.card.unmanaged_mib} MiB used outside gpuslice, and at "
            f"most {state.card.tolerated_mib} MiB lets it be given whole ({where})."
        )
    if request.whole or (why in (Misfit.SHARED, Misfit.TAKEN_WHOLE) and state.room_mib > 0):
        return (
            f"The emptiest card has {counted(taken.tenants, 'tenant')} with "
            f"{taken.memory_mib} MiB ({where})."
        )
    sentence = f"The most any card has free is {state.room_mib} MiB ({where})"
    if request.memory_percent is not None:
        sentence += f", where that share is {grant_for(request, state.card).memory_mib} MiB"
    if state.card.unmanaged_mib:
        sentence += f"; {state.card.unmanaged_mib} MiB of that card is used outside gpuslice"
    return sentence + "."
