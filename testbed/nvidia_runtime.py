"""Plays the NVIDIA container runtime's part: gives a bundle the cards that its variable names.

Usage: nvidia_runtime.py BUNDLE CDI_SPEC
"""

import json
import sys
from pathlib import Path

config_path = Path(sys.argv[1], "config.json")
config = json.loads(config_path.read_text())
spec = json.loads(Path(sys.argv[2]).read_text())

environment = dict(entry.split("=", 1) for entry in config["process"]["env"])
wanted = environment.get("NVIDIA_VISIBLE_DEVICES", "void").split(",")
devices = [each for each in spec["devices"] if each["name"] in wanted or wanted == ["all"]]
for part in [spec, *devices] if devices else []:
    config["mounts"] += [
        {
            "source": each["hostPath"],
            "destination": each["containerPath"],
            "options": each["options"],
        }
        for each in part["containerEdits"]["mounts"]
    ]
config_path.write_text(json.dumps(config))
