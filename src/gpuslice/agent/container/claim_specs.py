"""CDI specs that carry a container's edits, since a DRA plugin can answer only with CDI names.

kubelet keeps our answer for the claim's life. So the names depend on nothing but the claim's own,
and an agent that has lost its disk defines the same ones again.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuslice.agent.cards.mig_specs import CLAIM_PREFIX, digest, name_in_claim
from gpuslice.agent.container.injection import Edits
from gpuslice.files.stored import write_atomically

_KIND = "gpuslice.io/claim"


def cdi_devices(claim: str, request: str, edits: Edits) -> list[str]:
    """Ours comes first, since the spec of a MIG instance may have to replace a variable."""
    return [f"{_KIND}={name_in_claim(claim, request)}", *edits.cdi_devices]


class ClaimSpecs:
    """One spec for each claim, which is named as namespace/name, with a device for each request."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, claim: str) -> Path:
        return self._folder / f"{CLAIM_PREFIX}{digest(claim)}.json"

    def write(self, claim: str, by_request: Mapping[str, Edits]) -> None:
        devices = [
            {"name": name_in_claim(claim, request), "containerEdits": _described(edits)}
            for request, edits in by_request.items()
        ]
        text = json.dumps({"cdiVersion": "0.5.0", "kind": _KIND, "devices": devices}).encode()
        path = self.path(claim)
        # The runtime reads every spec again whenever one changes.
        if not path.is_file() or path.read_bytes() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text)

    def keep_only(self, claims: Collection[str]) -> None:
        with suppress(OSError):
            for path in set(self._folder.glob(f"{CLAIM_PREFIX}*.json")) - set(
                map(self.path, claims)
            ):
                path.unlink()


def _described(edits: Edits) -> dict[str, Any]:
    return {
        "env": [f"{name}={value}" for name, value in edits.env.items()],
        "mounts": [
            {
                "hostPath": each.host_path,
                "containerPath": each.container_path,
                "type": "bind",
                # A neighbour could make its activity file a setuid program.
                "options": ["rbind", "rprivate", "nosuid", "ro" if each.read_only else "rw"],
            }
            for each in edits.mounts
        ],
        "deviceNodes": [{"path": path, "permissions": "rwm"} for path in edits.devices],
    }
