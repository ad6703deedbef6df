"""What test_hardware.py and report.py have workload.py do with PyTorch."""

import time
from functools import cache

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


@cache
def _training():
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4).cuda()
    return model, torch.optim.AdamW(model.parameters()), torch.ones(16, 128, 256, device="cuda")


def _train(steps):
    model, optimizer, batch = _training()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    torch.cuda.synchronize()


def step_ms(steps=100):
    _train(10)
    began = time.perf_counter()
    _train(steps)
    return (time.perf_counter() - began) * 1000 / steps


def longest_launch_ms():
    """The host's time inside one launch call, over a training step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _train(1)
    launches = (each for each in profile.events() if "LaunchKernel" in each.name)
    return max(each.time_range.elapsed_us() for each in launches) / 1000
