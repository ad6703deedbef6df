"""Warnings about keys that seem to ask for an accelerator and are not read."""

from itertools import islice

from gpuslice.cluster.holdings import MIRROR
from gpuslice.core.model.errors import InputError
from gpuslice.dialects.pods import pod_request
from gpuslice.dialects.stray import idle_options, strays
from gpuslice.dialects.switches import Switches, slips_in
from gpuslice.kube.objects import Pod

_MOST = 8  # the API server passes on 4096 characters of warnings


def advise(pod: Pod, switches: Switches) -> list[str]:
    """For a pod that does not depend on the webhook, and so is neither refused nor changed."""
    try:
        if MIRROR in pod.metadata.annotations or switches.left_to(pod):
            return about_slips(pod)
        return about_strays(pod, asks=bool(pod_request(pod).requests))
    except InputError as error:
        return [str(error)]


def about_slips(pod: Pod) -> list[str]:
    return list(islice(slips_in(pod), _MOST))


def about_strays(pod: Pod, asks: bool) -> list[str]:
    warnings = [str(each) for each in strays(pod) if not each.is_passed_through][:_MOST]
    if not (asks or pod.spec.resource_claims) and (idle := idle_options(pod)):
        warnings.append(f"{idle[0]} has no effect, since no container asks for a card")
    return warnings
