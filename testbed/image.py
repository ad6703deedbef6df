"""The cluster's images, all on busybox and this machine's glibc and Python.

There is no registry, so they are written as a `docker save` archive. It is kept until its sources
change.
"""

import hashlib
import importlib.util
import io
import json
import platform
import re
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from gpuslice import __version__
from testbed import installed, tools
from testbed.host import BUILD, CHART, CHECKOUT, ClusterError, run

IMAGE = "localhost/probe:1"
PAUSE_IMAGE = "localhost/pause:1"

_PYTHON_LIBRARY = f"usr/local/lib/python{sysconfig.get_python_version()}"
_UNWANTED = re.compile(
    r"(^|/)(tests?|site-packages|idlelib|lib2to3|ensurepip|config-.*|_?tkinter.*|_test.*)(/|$)"
    r"|\.pyc$"
)


def archive() -> Path:
    stamp = installed.stamp(*installed.SOURCES, "testbed", "tests/native/support/workload.py")
    path = BUILD / f"images-{stamp}.tar"
    if not path.exists():
        for old in BUILD.glob("images-*"):
            old.unlink()
        _build(path.with_suffix(".new"))
        path.with_suffix(".new").rename(path)
    return path


def _build(archive: Path) -> None:
    busybox, kube_scheduler = tools.program("busybox"), Path(tools.program("kube-scheduler"))
    applets = [f"bin/{name}" for name in run(busybox, "--list").split() if name != "busybox"]
    with tempfile.TemporaryDirectory() as folder:
        ours = dict(installed.files(Path(folder), f"{_PYTHON_LIBRARY}/site-packages"))
        libraries = [path for path in ours.values() if path.suffix == ".so"]
        files = {
            "base.tar": _layer({"bin/busybox": Path(busybox)}, dict.fromkeys(applets, "busybox")),
            "python.tar": _layer(
                dict(_python_files([kube_scheduler, *libraries])),
                {"usr/local/bin/python": "python3"},
            ),
            "ours.tar": _layer(ours, {}),
            "stock.tar": _layer({"usr/local/bin/kube-scheduler": kube_scheduler}, {}),
        }
    digests = {name: f"sha256:{hashlib.sha256(data).hexdigest()}" for name, data in files.items()}
    # Under the names that the chart gives them by default.
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    version = re.findall(r"v[\d.]+", run(kube_scheduler, "--version"))[0]
    stock_tag = f"{values['scheduler']['kubeScheduler']['repository']}:{version}"
    with_python = ["base.tar", "python.tar"]
    manifest = []
    for tag, command, layers in (
        (PAUSE_IMAGE, ["sleep", "2147483647"], ["base.tar"]),
        (IMAGE, ["probe"], with_python),
        (
            f"{values['image']['repository']}:{__version__}",
            ["gpuslice"],
            [*with_python, "ours.tar"],
        ),
        (stock_tag, ["kube-scheduler"], [*with_python, "stock.tar"]),
    ):
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Env": ["PATH=/usr/local/bin:/bin"], "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": [digests[layer] for layer in layers]},
        }
        files[f"{command[0]}.json"] = json.dumps(config).encode()
        manifest.append({"Config": f"{command[0]}.json", "Layers": layers, "RepoTags": [tag]})
    files["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(archive, "w") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))


def _python_files(more_binaries: list[Path]) -> Iterator[tuple[str, Path]]:
    interpreter = Path(sys.executable).resolve()
    binaries = [interpreter, CHECKOUT / "src/gpuslice/_native/libgpuslice.so", *more_binaries]
    standard = Path(sysconfig.get_path("stdlib"))
    for path in list(standard.rglob("*")):
        relative = str(path.relative_to(standard))
        if not _UNWANTED.search(relative) and path.is_file():
            yield from installed.with_bytecode(f"{_PYTHON_LIBRARY}/{relative}", path)
            binaries += [path] if path.suffix == ".so" else []

    needed = run("ldd", *binaries)
    for name, path in re.findall(r"^\t(\S+) => (/\S+)", needed, re.M):
        if "site-packages" not in path:  # a package's own comes with it
            yield f"lib/{platform.machine()}-linux-gnu/{name}", Path(path)
    for loader in re.findall(r"^\t(/\S+) \(", needed, re.M):
        yield loader.lstrip("/"), Path(loader)

    pynvml = importlib.util.find_spec("pynvml")
    if pynvml is None or pynvml.origin is None:
        raise ClusterError("nvidia-ml-py is not installed")
    yield "usr/local/bin/python3", interpreter
    yield "usr/local/bin/probe", CHECKOUT / "testbed/probe.py"
    yield f"{_PYTHON_LIBRARY}/pynvml.py", Path(pynvml.origin)
    yield f"{_PYTHON_LIBRARY}/workload.py", CHECKOUT / "tests/native/support/workload.py"
    yield f"{_PYTHON_LIBRARY}/tenant.py", CHECKOUT / "src/gpuslice/views/demo/tenant.py"


def _layer(files: dict[str, Path], links: dict[str, str]) -> bytes:
    folders = {str(parent) for name in files for parent in Path(name).parents} - {"."}
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for folder in sorted(folders | {"etc", "tmp"}):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777 if folder == "tmp" else 0o755
            tar.addfile(entry)
        for name, path in files.items():
            entry = tarfile.TarInfo(name)
            status = path.stat()
            # Python trusts its bytecode only while the source's time is unchanged.
            entry.size, entry.mtime, entry.mode = status.st_size, int(status.st_mtime), 0o755
            with path.open("rb") as file:
                tar.addfile(entry, file)
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return layer.getvalue()
