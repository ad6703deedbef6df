"""What test_hardware.py has workload.py do with PyTorch."""

import torch

MIB = 1 << 20
held = []


def fill():
    """How many MiB of tensors it got before PyTorch ran out."""
    try:
        while len(held) < 100:
            held.append(torch.ones(128 * MIB, dtype=torch.uint8, device="cuda"))
    except torch.cuda.OutOfMemoryError:
        return 128 * len(held)
    return None


def empty():
    held.clear()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def seen():
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    assert torch.cuda.get_device_properties(0).total_memory == total
    return (total - free) / MIB, total / MIB


def product(replays=0):
    """The corner of a product of two matrices of ones, which is 256, added up over the replays."""
    ones, total = torch.ones(256, 256, device="cuda"), torch.zeros((), device="cuda")
    corner = (ones @ ones)[0, 0].item()
    if not replays:
        return corner
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += (ones @ ones)[0, 0]
    for _ in range(replays):
        graph.replay()
    return total.item()
