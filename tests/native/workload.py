"""Evaluates each line of input against the driver, and prints the result. Run as a script."""

import ctypes
import os
import sys

MIB = 1 << 20
cuda = ctypes.CDLL("libcuda.so.1")


def out(name, *arguments, kind=ctypes.c_uint64):
    """Calls a function whose first argument is its result. An error comes back negated."""
    value = kind()
    error = getattr(cuda, name)(ctypes.byref(value), *arguments)
    return -error if error else value.value


def handle(number):
    return ctypes.c_uint64(number)


def retain(device=0):
    cuda.cuInit(0)
    context = out("cuDevicePrimaryCtxRetain", device)
    if context > 0:
        cuda.cuCtxSetCurrent(handle(context))
    return context


def create(device=0):
    cuda.cuInit(0)
    return out("cuCtxCreate_v2", 0, device)


def alloc(size):
    return out("cuMemAlloc_v2", handle(size))


def managed(size):
    return out("cuMemAllocManaged", handle(size), 1)


def pitched(width, height):
    return out("cuMemAllocPitch_v2", ctypes.byref(handle(0)), handle(width), handle(height), 4)


def free(pointer):
    return cuda.cuMemFree_v2(handle(pointer))


def info():
    """Used and total MiB, as CUDA tells them."""
    total = handle(0)
    free_bytes = out("cuMemGetInfo_v2", ctypes.byref(total))
    return (total.value - free_bytes) / MIB, total.value / MIB


def nvml(index=0):
    """Used and total MiB, and what each process holds."""
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2)
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    return memory.used / MIB, memory.total / MIB, {p.pid: p.usedGpuMemory / MIB for p in processes}


def in_forked_child(function):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(writer, repr(function()).encode())
        os._exit(0)
    os.waitpid(pid, 0)
    return os.read(reader, 1000).decode()


def daemonise():
    os.closerange(3, 100)
    return [os.open(os.devnull, os.O_RDWR) for _ in range(10)]


if __name__ == "__main__":
    for line in sys.stdin:
        print(repr(eval(line)), flush=True)
