"""Keeping a command on the CPUs and memory of its cards' NUMA nodes. It inherits ours."""

import ctypes
import os
import platform
from collections.abc import Collection, Iterable

from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.hardware import sysfs

# The C library has no wrappers for these two, and libnuma may not be installed.
_SET_AND_GET_MEMPOLICY = {"x86_64": (238, 239), "aarch64": (237, 236)}
_DEFAULT, _PREFERRED, _BIND, _PREFERRED_MANY = 0, 1, 2, 5
_MASK_BITS = 1024
_WORD_BITS = 64


def out_of_reach(cards: Iterable[Card]) -> tuple[str, ...]:
    """The UUIDs of cards on a NUMA node of which this process may use no CPU."""
    allowed = os.sched_getaffinity(0)
    far = {numa for numa, cpus in sysfs.cpus_by_numa().items() if cpus and not cpus & allowed}
    return tuple(card.uuid for card in cards if card.numa in far)


def pin(numas: Collection[int | None], strict: bool) -> None:
    """Pins us to these NUMA nodes, within the CPUs that we may use. Only `strict` can fail."""
    cpus_by_numa = sysfs.cpus_by_numa()
    nodes = {numa for numa in numas if numa is not None and numa < _MASK_BITS}
    if len(nodes) < len(set(numas)) or not nodes < cpus_by_numa.keys():
        return  # a card has no NUMA node, or there is none to stay away from
    named = f"NUMA node {', '.join(map(str, sorted(nodes)))}"
    near = os.sched_getaffinity(0) & set().union(*(cpus_by_numa[numa] for numa in nodes))
    if not near:
        return
    os.sched_setaffinity(0, near)
    mode = _BIND if strict else _PREFERRED if len(nodes) == 1 else _PREFERRED_MANY
    try:
        _set_memory_policy(mode, nodes)
    except OSError as error:
        if strict:
            raise InputError(
                f"--numa strict: memory cannot be kept on {named}: {error.strerror}"
            ) from error


def _set_memory_policy(mode: int, nodes: Collection[int]) -> None:
    if (numbers := _SET_AND_GET_MEMPOLICY.get(platform.machine())) is None:
        raise OSError(0, "this kind of processor is not supported")
    syscall, number = ctypes.CDLL(None, use_errno=True).syscall, ctypes.c_long
    current = ctypes.c_int(_DEFAULT)
    syscall(number(numbers[1]), ctypes.byref(current), None, number(0), None, number(0))
    if current.value != _DEFAULT and mode != _BIND:
        return  # as after numactl
    mask = (ctypes.c_uint64 * (_MASK_BITS // _WORD_BITS))()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    if syscall(number(numbers[0]), number(mode), mask, number(_MASK_BITS + 1)) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
