#!/usr/local/bin/python3 -S
"""The test image's program: takes all the card memory it can, says what it saw, and sleeps.

--once exits after the report. --stubborn ignores SIGTERM.
"""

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


def fill_cards() -> list[dict[str, Any]]:
    cuda = importlib.import_module("tenant").Cuda()
    for device in cuda.devices:
        for power in range(17, 0, -1):
            while cuda.allocate(device, 1 << power):
                pass
    return [cuda.look(device) for device in cuda.devices]


try:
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
report = json.dumps({"pod": os.uname().nodename, "cards": cards, "variables": theirs, "cpus": cpus})
print(report, flush=True)
if "--once" not in sys.argv:
    Path("/tmp/report.json").write_text(report)
    while True:
        time.sleep(3600)
