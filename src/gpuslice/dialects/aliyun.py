"""Aliyun's gpushare: memory on one card for the whole pod, in a unit that the cluster sets.

The webhook writes any unit but GiB on the pod, so a later change of the setting cannot resize it.
"""

import re

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import Request, Role
from gpuslice.dialects.fields import MOST_MIB, Dialect, Given, number, plain_size_mib
from gpuslice.dialects.native import ALIYUN_UNIT
from gpuslice.kube.objects import Container, Pod

MEMORY = "aliyun.com/gpu-mem"
VARIABLE_PREFIX = "ALIYUN_COM_GPU_MEM_"
DEFAULT_UNIT = "GiB"
UNITS_MIB = {"GiB": 1024, "MiB": 1}


def _unit(pod: Pod) -> str:
    unit = pod.metadata.annotations.get(ALIYUN_UNIT, DEFAULT_UNIT)
    if unit not in UNITS_MIB:
        raise InputError(f"{ALIYUN_UNIT} is {unit[:40]!r}; it must be GiB or MiB")
    return unit


def _request(pod: Pod, container: Container, role: Role) -> Request | None:
    limits = container.resources.limits
    if MEMORY not in limits:
        return None
    unit = _unit(pod)
    try:
        memory = plain_size_mib(limits, MEMORY, UNITS_MIB[unit], unit)
    except InputError as error:
        if (number(limits, MEMORY) or 0) > MOST_MIB:
            raise
        raise InputError(f"{error}, or start gpuslice with --aliyun-unit MiB") from error
    if not memory:
        return None
    return Request(
        container=container.name, role=role, memory_mib=memory, up_to_total=True, together=True
    )


def _environment(pod: Pod, container: Container, given: Given) -> dict[str, str]:
    card = given[0][1]
    own = number(container.resources.limits, MEMORY) or 0
    apps = sum(number(each.resources.limits, MEMORY) or 0 for each in pod.spec.containers)
    values = {"CONTAINER": own, "POD": max(own, apps), "IDX": card.device_number}
    if card.total_mib is not None:
        values["DEV"] = card.total_mib // UNITS_MIB[_unit(pod)]
    return {VARIABLE_PREFIX + name: str(value) for name, value in values.items()}


DIALECT = Dialect(
    name="aliyun",
    prefixes=("aliyun.com/gpu-",),
    limits=(MEMORY,),
    records=re.compile(VARIABLE_PREFIX + "(IDX|POD|DEV|CONTAINER|ASSIGNED|ASSUME_TIME)"),
    request=_request,
    environment=_environment,
)
