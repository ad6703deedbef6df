"""Whether the runtime can resolve each CDI device that the agent will name."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

import msgspec
import yaml
from msgspec import Struct

from gpuslice.agent.checks.findings import Check, Finding, few
from gpuslice.agent.checks.host import Garbled, Host, parsing
from gpuslice.agent.checks.nvidia_runtime import HANDOVER
from gpuslice.agent.checks.runtime import Runtime
from gpuslice.agent.checks.settings import NodeSettings
from gpuslice.core.model.cards import Card

SPEC = Check("cdi-spec")


class _Mount(Struct, rename="camel"):
    host_path: str


class _Edits(Struct):
    mounts: list[_Mount] | None = None


class _Device(Struct):
    name: str | int


class _Spec(Struct, rename="camel"):
    cdi_version: str
    kind: str
    devices: list[_Device]
    container_edits: _Edits | None = None


@dataclass
class _Specs:
    by_path: dict[PurePath, _Spec] = field(default_factory=dict)
    garbled: list[str] = field(default_factory=list)

    def defining(self, kind: str) -> dict[str, list[PurePath]]:
        """The files that define each device. A later folder wins, and two in one folder clash."""
        files: dict[str, list[PurePath]] = defaultdict(list)
        for path, spec in self.by_path.items():
            for name in (str(each.name) for each in spec.devices if spec.kind == kind):
                files[name] = [*(p for p in files[name] if p.parent == path.parent), path]
        return dict(files)


def check_cdi_handover(host: Host, runtime: Runtime, settings: NodeSettings) -> Iterator[Finding]:
    switch_on = f"Set {runtime.cdi_setting}, and restart it."
    ours = settings.cdi_dirs[-1]
    if runtime.cdi is None:
        yield HANDOVER.unknown(
            "enable_cdi is not set, which is off in containerd 1 and on in 2, and the version of "
            "the running one cannot be read.",
            switch_on,
        )
    elif not runtime.cdi:
        yield HANDOVER.problem(f"CDI is off in {runtime.name}, so pods get no card.", switch_on)
    elif any(card.profiles for card in settings.cards) and host.locate(ours) not in (
        host.locate(PurePath(each)) for each in runtime.cdi_dirs
    ):
        yield HANDOVER.problem(
            f"The agent writes specs for dynamic MIG in {ours}, which {runtime.name} does not "
            "read.",
            f"Add it to cdi_spec_dirs in {runtime.config}, or change the agent's --cdi-dir.",
        )
    else:
        yield HANDOVER.ok(f"CDI is on in {runtime.name}.")


def check_specs(
    host: Host, folders: tuple[str, ...], kind: str, cards: tuple[Card, ...]
) -> Iterator[Finding]:
    if not cards:
        yield SPEC.unknown("No card is known to look for.", "Mend the driver first.")
        return
    specs = _read_specs(host, folders)
    files = specs.defining(kind)
    needed = {name: card for card in cards for name in _device_names(card)}
    # For dynamic MIG the agent needs only the driver's files, from any spec of the kind.
    used = sorted(
        {path for name in needed for path in files.get(name, ())}
        or [path for path, spec in specs.by_path.items() if spec.kind == kind][-1:]
    )
    target = next((path for paths in files.values() for path in paths), None)
    generate = _how_to_generate(target or PurePath(*folders[-1:], "nvidia.yaml"))
    missing = sorted({card.index for name, card in needed.items() if name not in files})
    if missing or not used:
        which = f" names card {few(list(map(str, missing)), 8)} by UUID" if missing else " exists"
        found = f"No spec of the kind {kind} in {' or '.join(folders)}{which}."
        for other in sorted({spec.kind for spec in specs.by_path.values()} - {kind}):
            if needed and needed.keys() <= specs.defining(other).keys():
                generate += f" Or set agent.cdi.kind={other}, whose spec names them."
        yield SPEC.problem(" ".join([found, *(f"{e}." for e in specs.garbled[:1])]), generate)
    elif clash := next((files[name] for name in needed if len(files[name]) > 1), None):
        yield SPEC.problem(
            f"{clash[0]} and {clash[1]} define the same device, so the runtime takes neither.",
            "Remove one of them.",
        )
    elif gone := [each for path in used for each in _missing_files(host, specs.by_path[path])]:
        yield SPEC.problem(
            f"The spec mounts {few(gone, 1)}, which the host lacks, as after a change of driver.",
            generate,
        )
    else:
        yield SPEC.ok(f"{few(list(map(str, used)))} names every card by UUID.")


def _device_names(card: Card) -> list[str]:
    return [name for each in card.instances for name in each.devices] if card.mig else [card.uuid]


def _how_to_generate(path: PurePath) -> str:
    return (
        f"On the node, run `nvidia-ctk cdi generate --device-name-strategy=uuid --output={path}`."
    )


def _missing_files(host: Host, spec: _Spec) -> list[str]:
    mounts = (spec.container_edits and spec.container_edits.mounts) or []
    return [each.host_path for each in mounts if not host.exists(PurePath(each.host_path))]


def _read_specs(host: Host, folders: tuple[str, ...]) -> _Specs:
    """Reads the folders' specs. Raises Unreadable, as a closed file may be the one that counts."""
    specs = _Specs()
    for folder in map(PurePath, folders):
        for path in (folder / name for name in host.names(folder)):
            if path.suffix not in (".json", ".yaml"):
                continue
            try:
                if (data := host.read(path)) is not None:
                    specs.by_path[path] = _parse(path, data)
            except Garbled as error:  # the runtime skips it too
                specs.garbled.append(str(error))
    return specs


def _parse(path: PurePath, data: bytes) -> _Spec:
    """Parses a CDI spec. The runtime reads JSON as YAML, but JSON's own parser is far faster."""
    with parsing(path):
        try:
            document = json.loads(data)
        except ValueError:
            document = next(yaml.safe_load_all(data), None)
        return msgspec.convert(document, _Spec)
