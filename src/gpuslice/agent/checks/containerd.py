"""containerd's settings for Kubernetes, from its config file and all that it imports."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

import msgspec
from msgspec import Struct, field

from gpuslice.agent.checks.host import Garbled, Host, Process, Unreadable, parsing
from gpuslice.agent.checks.runtime import DEFAULT_CDI_DIRS, Runtime, merged

_DEFAULT_CONFIG = PurePath("/etc/containerd/config.toml")
_RANCHER = re.compile(r"/var/lib/rancher/(k3s|rke2)/")
# The CRI plugin's table, by the version of the config format.
_TABLES = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}
# A Go program holds the names of its packages, and these moved in containerd 2.
_SERVER_PACKAGES = {
    b"/containerd/containerd/services/server": 1,
    b"/containerd/v2/cmd/containerd/server": 2,
}
_MOST_FILES = 256


class _File(Struct):
    version: int = 0
    imports: list[str] = []
    disabled_plugins: list[str] = []
    plugins: dict[str, dict[str, Any]] = {}


class _Handler(Struct):
    options: dict[str, Any] = {}

    @property
    def program(self) -> str:
        return next((str(v) for k, v in self.options.items() if k.lower() == "binaryname"), "")


class _Handlers(Struct):
    default_runtime_name: str = "runc"
    runtimes: dict[str, _Handler] = {}


class _Cri(Struct):
    enable_cdi: bool | None = None
    cdi_spec_dirs: tuple[str, ...] = DEFAULT_CDI_DIRS
    containerd: _Handlers = field(default_factory=_Handlers)


def config_path(process: Process) -> PurePath:
    if given := process.path_flag("config", "c"):
        return given
    # k3s hides its containerd's arguments.
    if rancher := _RANCHER.match(process.link("exe") or ""):
        return PurePath(rancher[0], "agent/etc/containerd/config.toml")
    return _DEFAULT_CONFIG


def is_ranchers(process: Process) -> bool:
    return bool(_RANCHER.match(str(config_path(process))))


def read_containerd(host: Host, process: Process) -> Runtime:
    config = config_path(process)
    files = dict(_files(host, config))
    if any({"cri", _TABLES[2]} & set(file.disabled_plugins) for file in files.values()):
        raise Unreadable(f"{config} disables CRI, so this containerd is not kubelet's runtime")
    newest = max((file.version for file in files.values()), default=1)
    if major := 2 if newest > 2 else _major_version(process.folder / "exe"):
        return _as_read_by(major, config, files)
    old, new = (_as_read_by(major, config, files) for major in (1, 2))
    if replace(old, cdi=new.cdi, cdi_setting=new.cdi_setting) != new:
        raise Unreadable(
            f"containerd 1 and 2 read {config} and its imports differently, and the version of "
            "the running one cannot be read"
        )
    return old if old.cdi == new.cdi else replace(old, cdi=None)


def _files(host: Host, config: PurePath) -> Iterator[tuple[PurePath, _File]]:
    pending, seen = [config], set()
    while pending:
        if (path := PurePath(os.path.normpath(pending.pop(0)))) in seen:
            continue
        seen.add(path)
        if len(seen) > _MOST_FILES:
            raise Unreadable(f"{config} imports more than {_MOST_FILES} files")
        if (table := host.toml(path)) is None:
            if path == _DEFAULT_CONFIG:
                continue
            raise Garbled(f"{path} does not exist")
        with parsing(path):
            file = msgspec.convert(table, _File)
        yield path, file
        for name in file.imports:
            pending += host.glob(path.parent / name) if "*" in name else [path.parent / name]


def _as_read_by(major: int, config: PurePath, files: dict[PurePath, _File]) -> Runtime:
    table: dict[str, Any] = {}
    last = config
    # containerd 1 reads every file in the last format stated, and 2 reads each in its own.
    stated = [file.version for file in files.values() if file.version > 0]
    common = min(stated[-1] if stated else 1, 3)
    for path, file in files.items():
        names = [_TABLES[common]] if major == 1 else _tables_in(file)
        for part in (file.plugins[name] for name in names if name in file.plugins):
            with parsing(path):
                msgspec.convert(part, _Cri)
            # Before 2.0 an import replaces the plugin's whole table.
            table = merged(table, part) if major > 1 else part
            if major == 1 or "enable_cdi" in part:
                last = path
    cri = msgspec.convert(table, _Cri)
    version = common if files else 2
    if major > 1 and last in files and files[last].version > 0:
        version = min(files[last].version, 3)
    plugin = f'plugins."{_TABLES[version]}"'
    place = str(last) if files else f"a new {last} that starts with version = 2"
    default_setting = f"default_runtime_name under [{plugin}.containerd]"
    if rancher := _RANCHER.match(place):  # it writes the file anew at each start
        place = f"the template {last.with_name('config-v3.toml') if version > 2 else last}.tmpl"
        default_setting = f"default-runtime in /etc/rancher/{rancher[1]}/config.yaml"
    return Runtime(
        name="containerd",
        config=config,
        cdi=major > 1 if cri.enable_cdi is None else cri.enable_cdi,
        cdi_dirs=cri.cdi_spec_dirs,
        default_handler=cri.containerd.default_runtime_name,
        handlers={name: each.program for name, each in cri.containerd.runtimes.items()},
        hooks={},
        cdi_setting=f"enable_cdi = true under [{plugin}] in {place}",
        default_setting=default_setting,
    )


def _tables_in(file: _File) -> list[str]:
    """The names of the CRI table that containerd 2 reads in this file: its format's, and newer."""
    return [name for version, name in _TABLES.items() if version >= min(file.version, 3)]


def _major_version(program: Path) -> int | None:
    """containerd's major version, from the bytes of its program, which a pod could not run."""
    try:
        status = program.stat()
        return _search(program, (status.st_ino, status.st_mtime_ns))
    except OSError:
        return None


@lru_cache(maxsize=4)
def _search(program: Path, _identity: tuple[int, int]) -> int | None:
    window = b""
    with program.open("rb") as file:
        while chunk := file.read(1 << 20):
            window = window[-64:] + chunk
            for package, major in _SERVER_PACKAGES.items():
                if package in window:
                    return major
    return None
