"""CRI-O's settings, from its config file, its drop-in folder and its OCI hooks."""

from pathlib import PurePath
from typing import Any

import msgspec
from msgspec import Struct, field

from gpuslice.agent.checks.host import Host, Process, parsing
from gpuslice.agent.checks.runtime import DEFAULT_CDI_DIRS, Runtime, merged


class _Handler(Struct):
    runtime_path: str = ""


class _Settings(Struct):
    default_runtime: str = ""
    cdi_spec_dirs: tuple[str, ...] = DEFAULT_CDI_DIRS
    hooks_dir: tuple[str, ...] = ("/usr/share/containers/oci/hooks.d",)
    runtimes: dict[str, _Handler] = {}


class _Crio(Struct):
    runtime: _Settings = field(default_factory=_Settings)


class _File(Struct):
    crio: _Crio = field(default_factory=_Crio)


class _Program(Struct):
    path: str


class _Hook(Struct):
    hook: _Program | str  # a string in the format before 1.0.0


def read_crio(host: Host, process: Process) -> Runtime:
    config = process.path_flag("config", "c") or PurePath("/etc/crio/crio.conf")
    drop_ins = process.path_flag("config-dir", "d") or PurePath("/etc/crio/crio.conf.d")
    table: dict[str, Any] = {}
    for path in (config, *(drop_ins / name for name in host.names(drop_ins))):
        part = host.toml(path) or {}
        with parsing(path):
            msgspec.convert(part, _File)
        table = merged(table, part)
    settings = msgspec.convert(table, _File).crio.runtime
    # A later folder's file hides an earlier one's of the same name.
    hooks = {
        path.name: path
        for folder in settings.hooks_dir
        for path in host.glob(PurePath("/", folder, "*.json"))
    }
    return Runtime(
        name="CRI-O",
        config=config,
        cdi=True,
        cdi_dirs=settings.cdi_spec_dirs,
        default_handler=process.flag("default-runtime") or settings.default_runtime,
        handlers={name: each.runtime_path for name, each in settings.runtimes.items()},
        hooks={path: _program_of(host, path) for path in hooks.values()},
        default_setting=f"default_runtime under [crio.runtime] in {drop_ins}",
    )


def _program_of(host: Host, path: PurePath) -> str:
    with parsing(path):
        hook = msgspec.json.decode(host.read(path) or b"", type=_Hook).hook
    return hook if isinstance(hook, str) else hook.path
