#!/usr/local/bin/python3 -S
"""The test image's program: takes all the card memory it can, says what it saw, and sleeps.

--once exits after the report. --stubborn ignores SIGTERM.
"""

import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

signal.signal(signal.SIGTERM, signal.SIG_IGN if "--stubborn" in sys.argv else lambda *_: sys.exit())

cuda = importlib.import_module("tenant").Cuda()
for device in cuda.devices:
    for power in range(17, 0, -1):
        while cuda.allocate(device, 1 << power):
            pass
report = json.dumps(
    {"pod": os.uname().nodename, "cards": [cuda.look(n) for n in cuda.devices], "at": time.time()}
)
print(report, flush=True)
if "--once" not in sys.argv:
    Path("/tmp/report.json").write_text(report)
    while True:
        time.sleep(3600)
