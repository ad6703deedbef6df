"""kubelet's topology manager policy, from the command line and files of the running kubelet.

Its `configz` endpoint would tell too, but the right to read that lets one run commands in any pod.
"""

import re
import socket
import struct
from pathlib import Path

import yaml

from gpuslice.core.cards import TopologyPolicy
from gpuslice.core.errors import InputError

_CREDENTIALS = struct.Struct("3i")


def listener_pid(path: Path) -> int:
    """0 if it is in a pid namespace that we cannot see."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(str(path))
        answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(answer)[0])


def policy_of(process: Path) -> TopologyPolicy:
    """`process` is its folder in /proc. A flag wins over drop-in files, and those over the rest."""
    try:
        line = (process / "cmdline").read_text(errors="replace")
        stated = _flag(line, "topology-manager-policy")
        if stated is None and not Path(line.partition("\0")[0]).name.startswith("kubelet"):
            raise InputError("it is part of another program")
        for path in [] if stated else _config_files(process, line):
            config = yaml.safe_load(path.read_bytes()) or {}
            stated = config.get("topologyManagerPolicy") or stated
        return TopologyPolicy(stated or TopologyPolicy.NONE)
    except (OSError, ValueError, AttributeError, yaml.YAMLError) as error:
        raise InputError(" ".join(str(error).split())) from error


def _config_files(process: Path, line: str) -> list[Path]:
    def as_it_sees(name: str) -> Path:
        return process / ("root" if name.startswith("/") else "cwd") / name.lstrip("/")

    main, folder = _flag(line, "--config"), _flag(line, "--config-dir")
    drop_ins = sorted(as_it_sees(folder).rglob("*.conf")) if folder else []
    return [as_it_sees(main), *drop_ins] if main else drop_ins


def _flag(line: str, name: str) -> str | None:
    values = re.findall(rf"{name}[=\0]([^\0]+)", line)
    return str(values[-1]) if values else None
