"""Keeping a command on the CPUs and memory of its cards' NUMA nodes. It inherits ours."""

import ctypes
import os
from collections.abc import Collection

# The C library has no wrappers for these two, and libnuma may not be installed.
_SET_AND_GET_MEMPOLICY = {"x86_64": (238, 239), "aarch64": (237, 236)}
_DEFAULT, _PREFERRED, _BIND, _PREFERRED_MANY = 0, 1, 2, 5
MASK_BITS = 1024
_WORD_BITS = 64


def pin(nodes: Collection[int], cpus: Collection[int], strict: bool) -> None:
    """Pins us to these NUMA nodes, within the CPUs that we may use. Only `strict` can fail."""
    if not (near := os.sched_getaffinity(0) & set(cpus)):
        return
    os.sched_setaffinity(0, near)
    mode = _BIND if strict else _PREFERRED if len(nodes) == 1 else _PREFERRED_MANY
    try:
        _set_memory_policy(mode, nodes)
    except OSError:
        if strict:
            raise


def _set_memory_policy(mode: int, nodes: Collection[int]) -> None:
    if (numbers := _SET_AND_GET_MEMPOLICY.get(os.uname().machine)) is None:
        raise OSError(0, "this kind of processor is not supported")
    syscall, number = ctypes.CDLL(None, use_errno=True).syscall, ctypes.c_long
    current = ctypes.c_int(_DEFAULT)
    syscall(number(numbers[1]), ctypes.byref(current), None, number(0), None, number(0))
    if current.value != _DEFAULT and mode != _BIND:
        return  # as after numactl
    mask = (ctypes.c_uint64 * (MASK_BITS // _WORD_BITS))()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    if syscall(number(numbers[0]), number(mode), mask, number(MASK_BITS + 1)) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
