#!/usr/local/bin/python3 -S
"""The test image's program: takes all the card memory it can, says what it saw, and sleeps.

--once exits after the report. --stubborn ignores SIGTERM. --elastic follows its limit, and at
every moment holds at least as much as its report says.
"""

import ctypes
import importlib
import json
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any

signal.signal(signal.SIGTERM, signal.SIG_IGN if "--stubborn" in sys.argv else lambda *_: sys.exit())


pointers: list[ctypes.c_uint64] = []


def fill_cards() -> list[dict[str, Any]]:
    for device in cuda.devices:
        for power in range(17, 0, -1):
            while pointer := cuda.allocate(device, 1 << power):
                pointers.append(ctypes.c_uint64(pointer))
    return [cuda.look(device) for device in cuda.devices]


def publish(cards: list[dict[str, Any]]) -> None:
    Path("/tmp/draft.json").write_text(json.dumps({**report, "cards": cards}))
    Path("/tmp/draft.json").rename("/tmp/report.json")


def follow(filled: list[dict[str, Any]]) -> None:
    """A limit that it cannot fill, several times in a row, is one that the card does not have."""
    shown, misses = None, 0
    while True:
        cards = [cuda.look(device) for device in cuda.devices]
        if any(now["total_mib"] < had["used_mib"] for now, had in zip(cards, filled, strict=True)):
            time.sleep(0.5)  # so that a cut that is freed too early is seen
            publish([{**card, "total_mib": 0} for card in cards])
            shown = None
            while pointers:
                ctypes.CDLL("libcuda.so.1").cuMemFree_v2(pointers.pop())
        if cards != shown:
            shown = filled = cards = fill_cards()
            if all(0 <= card["total_mib"] - card["used_mib"] < 2 for card in cards):
                misses = 0
                publish(cards)
            elif (misses := misses + 1) > 3:
                publish([{**card, "error": "it cannot fill its limit"} for card in cards])
            else:
                shown = None
        time.sleep(0.2)


try:
    cuda = importlib.import_module("tenant").Cuda()
    cards = fill_cards()
except SystemExit as failure:
    if failure.code is None:
        raise
    # An oversold card has no room for a context. The audit must still hear what we were given.
    limits = re.findall(r"card (\S+) (\d+)", Path("/etc/gpuslice/limits").read_text())
    cards = [{"uuid": u, "total_mib": int(size) >> 20, "error": failure.code} for u, size in limits]
theirs = {
    k: v
    for k, v in os.environ.items()
    if k.startswith(("CUDA_DEVICE", "GPU_", "ALIYUN_", "VOLCANO_"))
}
cpus = os.environ.get("GIVEN_CPUS")
report = {"pod": os.uname().nodename, "cards": cards, "variables": theirs, "cpus": cpus}
print(json.dumps(report), flush=True)
if "--elastic" in sys.argv and not any("error" in card for card in cards):
    follow(cards)
if "--once" not in sys.argv:
    publish(cards)
    while True:
        time.sleep(3600)
