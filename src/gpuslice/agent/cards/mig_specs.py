"""Handing over an instance that did not exist yet when kubelet asked what the container gets.

kubelet is given the name of a CDI device, and we define that just before the container starts.
What a claim hands over is named after the claim, which may outlive its record and its first pod.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from gpuslice.agent.grants.records import Record
from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grants
from gpuslice.core.model.mig import Instance
from gpuslice.files.stored import write_atomically
from gpuslice.hardware.driver.nvml_mig import Access
from gpuslice.hardware.mig_nodes import device_nodes

VISIBLE = "NVIDIA_VISIBLE_DEVICES"
_KIND = "gpuslice.io/mig"
_PREFIX = "gpuslice-mig-"
CLAIM_PREFIX = "gpuslice-claim-"

Accesses = Mapping[tuple[str, Instance], list[Access]]


def cdi_device(uid: str, container: str) -> str:
    return f"{_KIND}={_name(uid, container)}"


def claims_cdi_device(claim: str, request: str) -> str:
    return f"{_KIND}={name_in_claim(claim, request)}"


def name_in_claim(claim: str, request: str) -> str:
    """`claim` is namespace/name."""
    return f"claim-{digest(claim)}-{request}"


def digest(claim: str) -> str:
    """A claim's name may be too long for a file's."""
    return hashlib.sha256(claim.encode()).hexdigest()[:32]


def to_be_made(grants: Grants) -> bool:
    return any(grant.mig and grant.mig.to_be_made for grant in grants)


class MigSpecs:
    """Writes pods' CDI specs in the last of `folders`. With no `cdi_kind` they set only env."""

    def __init__(self, folders: Sequence[Path], cdi_kind: str | None, prefix: str = "") -> None:
        self._prefix = prefix
        self._folders = folders
        self._cdi_kind = cdi_kind

    def are_written(self, record: Record) -> bool:
        return all(path.exists() for path in self._specs(record))

    def write(self, record: Record, accesses: Accesses, cards: Sequence[Card]) -> None:
        for path, by_name in self._specs(record).items():
            devices = [
                {"name": name, "containerEdits": self._edits(grants, accesses, cards)}
                for name, grants in by_name.items()
            ]
            spec = {"cdiVersion": "0.5.0", **self._driver_files(), "kind": _KIND}
            text = json.dumps(spec | {"devices": devices}).encode()
            if not path.is_file() or path.read_bytes() != text:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, text)

    def keep_only(self, records: Iterable[Record]) -> None:
        with suppress(OSError):
            if written := set(self._folders[-1].glob(f"{_PREFIX}*.json")):
                for path in written.difference(*map(self._specs, records)):
                    path.unlink()

    def _specs(self, record: Record) -> dict[Path, dict[str, Grants]]:
        """Each file's devices. A claim has one file, as a name that two define is unusable."""
        found: dict[str, dict[str, str]] = {}
        for name, holders in record.claims.items():
            claim = f"{record.namespace}/{name}"
            named = {name_in_claim(claim, request): each for request, each in holders.items()}
            found[f"claim-{digest(claim)}"] = named
        if record.slots or not record.claims:
            found[record.uid] = {_name(record.uid, each): each for each in record.containers()}
        specs: dict[Path, dict[str, Grants]] = {}
        for stem, containers in found.items():
            for device, container in containers.items():
                if to_be_made(grants := record.grants_of(container)):
                    path = self._folders[-1] / f"{_PREFIX}{stem}.json"
                    specs.setdefault(path, {})[device] = grants
        return specs

    def _edits(self, grants: Grants, accesses: Accesses, cards: Sequence[Card]) -> dict[str, Any]:
        minors = {card.uuid: card.minor for card in cards}
        uuids: list[str] = []
        nodes = []
        for grant in grants:
            assert grant.mig is not None
            made = accesses.get((grant.uuid, grant.mig), [])
            uuids += [*grant.mig.devices, *(access.uuid for access in made)]
            for access in made if self._cdi_kind else ():
                if (minor := minors.get(grant.uuid)) is None:
                    raise InputError(f"NVML does not tell the device number of {grant.uuid}")
                nodes += device_nodes(minor, access)
        if self._cdi_kind is None:
            return {"env": [f"{VISIBLE}={','.join(self._prefix + uuid for uuid in uuids)}"]}
        # With their numbers, since the host need not have these nodes yet.
        described = ({"type": "c", "fileMode": 0o666, **n._asdict()} for n in dict.fromkeys(nodes))
        return {"deviceNodes": list(described)}

    def _driver_files(self) -> dict[str, Any]:
        """The common edits of NVIDIA's spec, which has no device for a card in MIG mode."""
        if self._cdi_kind is None:
            return {}
        for folder in reversed(self._folders):
            for path in sorted([*folder.glob("*.json"), *folder.glob("*.yaml")]):
                if (
                    not path.name.startswith((_PREFIX, CLAIM_PREFIX))
                    and (spec := _read(path)).get("kind") == self._cdi_kind
                ):
                    return {
                        key: spec[key] for key in ("cdiVersion", "containerEdits") if key in spec
                    }
        folders = " or ".join(map(str, self._folders))
        raise InputError(
            f"no CDI spec of the kind {self._cdi_kind} is in {folders}; run "
            "`nvidia-ctk cdi generate`, or see --cdi-dir"
        )


def _read(path: Path) -> dict[str, Any]:
    """Parses a CDI spec. It is empty for a broken file, which may well be another maker's."""
    try:
        spec = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return spec if isinstance(spec, dict) else {}


def _name(uid: str, container: str) -> str:
    return f"pod-{uid}-{container}"
