"""Alibaba's cluster-trace-gpu-v2023, as in the `data/csv` folder of the repository
hkust-adsl/kubernetes-scheduler-simulator. $TRACES names the folder."""

import os
from functools import cache
from pathlib import Path

from gpuslice.core.model.cards import Node
from gpuslice.offline.saved.reading import read_cluster
from gpuslice.offline.traces import TracePod, read_trace

FOLDER = Path(os.environ.get("TRACES") or Path(__file__).parents[3] / "shared/data/openb")
NODE_LIST = FOLDER / "openb_node_list_gpu_node.csv"
ABSENT = "The openb trace is absent, so its figures are left out. Set TRACES to its folder."
# Percent allocated, by Weng et al., "Beware of Fragmentation", USENIX ATC 2023.
PUBLISHED_FGD = {
    "default": 95.39,
    "cpu250": 93.41,
    "gpushare100": 86.90,
    "gpuspec33": 94.55,
    "multigpu50": 97.18,
}


@cache
def nodes() -> list[Node]:
    return list(read_cluster([NODE_LIST], for_replay=True).nodes.values())


@cache
def pods(name: str) -> list[TracePod]:
    return read_trace(FOLDER / f"openb_pod_list_{name}.csv")
