"""Tencent's gpu-manager: hundredths of a card, and memory in blocks."""

import re

from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import MOST_CARDS, Request, Role
from gpuslice.dialects.fields import Dialect, number, plain_size_mib
from gpuslice.kube.objects import Container, Pod

CORE = "tencent.com/vcuda-core"
MEMORY = "tencent.com/vcuda-memory"
BLOCK_MIB = 256


def _request(_: Pod, container: Container, role: Role) -> Request | None:
    limits = container.resources.limits
    core = number(limits, CORE, 0, MOST_CARDS * FULL_COMPUTE) or 0
    cards, part = divmod(core, FULL_COMPUTE)
    if cards and part:
        raise InputError(
            f"{CORE} is {core}; it must be from 1 to 99 for a share, or a multiple of 100 for "
            "whole cards"
        )
    if cards:
        return Request(container=container.name, role=role, cards=cards)
    memory = plain_size_mib(limits, MEMORY, BLOCK_MIB, f"{BLOCK_MIB} MiB blocks")
    if not core and not memory:
        return None
    if not core:
        raise InputError(f"{MEMORY} needs {CORE} beside it, from 1 to 99 for a share")
    if not memory:
        raise InputError(f"{CORE} is a share, so add {MEMORY}, in blocks of {BLOCK_MIB} MiB")
    return Request(
        container=container.name, role=role, memory_mib=memory, compute=core, up_to_total=True
    )


DIALECT = Dialect(
    name="tencent",
    prefixes=("tencent.com/vcuda-",),
    limits=(CORE, MEMORY),
    records=re.compile(r"tencent\.com/(predicate-(gpu-idx-[0-9]+|node|time)|gpu-assigned)"),
    request=_request,
)
