"""Stands in for the hardware's part in starting a container: edit_bundle.py BUNDLE CDI_SPEC

Like NVIDIA's runtime, it adds the cards that NVIDIA_VISIBLE_DEVICES names. And since the kernel has
no faked CPUs, it turns the container's CPU set into the variable GIVEN_CPUS.
"""

import json
import sys
from pathlib import Path

config_path = Path(sys.argv[1], "config.json")
config = json.loads(config_path.read_text())

if cpus := config["linux"].get("resources", {}).get("cpu", {}).pop("cpus", None):
    config["process"]["env"].append(f"GIVEN_CPUS={cpus}")

environment = dict(entry.split("=", 1) for entry in config["process"]["env"])
wanted = environment.get("NVIDIA_VISIBLE_DEVICES", "void").split(",")
mounts = []
if wanted != ["void"]:
    spec = json.loads(Path(sys.argv[2]).read_text())
    markers = {each["name"]: each["containerEdits"]["mounts"] for each in spec["devices"]}
    mounts += spec["containerEdits"]["mounts"]
    for name in wanted:
        if name not in markers:
            # An instance that is newer than the spec. Its UUID starts as its card's does.
            card = next(each for each in markers["all"] if name[4:28] in each["containerPath"])
            own = str(Path(card["containerPath"]).with_name(name))
            markers[name] = [card, {**card, "containerPath": own}]
        mounts += markers[name]
config["mounts"] += [
    {"source": each["hostPath"], "destination": each["containerPath"], "options": each["options"]}
    for each in mounts
]
config_path.write_text(json.dumps(config))
