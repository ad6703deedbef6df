"""The programs a cluster needs. They are unpacked under build/, from conda-forge and Debian."""

import os
import shutil
import sys
from pathlib import Path

from testbed.host import BUILD, ClusterError, run

KUBERNETES = "1.34"
TOOLS = BUILD / "tools"
PATH = f"{TOOLS}/env/bin:{TOOLS}/root/usr/bin:{TOOLS}/root/usr/sbin:{TOOLS}/root/bin"
CNI_PLUGINS = TOOLS / "root/usr/lib/cni"

_DONE = TOOLS / f"installed-{KUBERNETES}-crun"
_HOST_PACKAGES = {"ip": "iproute2", "openssl": "openssl", "nsenter": "util-linux"}
_DEBIAN_KEYS = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def missing() -> str | None:
    """Why this machine cannot run the cluster, if it cannot."""
    if os.geteuid() != 0:
        return "the test cluster needs root"
    if not _DONE.exists():
        if not (shutil.which("apt-get") and _DEBIAN_KEYS.exists()):
            return "the test cluster's programs are installed with apt, and this is not Debian"
        if not shutil.which("micromamba"):
            return "the test cluster's programs are installed with micromamba, which is not on PATH"
    try:
        run("unshare", "--net", "--mount", "--pid", "--fork", "true")
    except (ClusterError, OSError):
        return "the test cluster needs namespaces, which this machine does not let us create"
    return None


def program(name: str) -> str:
    found = shutil.which(name, path=PATH)
    if found is None:
        raise ClusterError(f"{name} is missing from {TOOLS}; remove that folder and try again")
    return found


def install_on_host(packages: dict[str, str]) -> None:
    """Installs Debian's package for each of these programs that is missing."""
    if lacking := [package for name, package in packages.items() if not shutil.which(name)]:
        print(f"Installing {', '.join(lacking)} with apt", file=sys.stderr)
        run("apt-get", "-qq", "update")
        run("apt-get", "-qq", "install", "-y", "--no-install-recommends", *lacking)


def debian_mirror() -> str:
    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise ClusterError("apt knows no Debian mirror; run `apt-get update`")
    return mirrors[0]


def install() -> None:
    install_on_host(_HOST_PACKAGES)
    if _DONE.exists():
        return
    print(f"Installing the cluster's programs into {TOOLS}", file=sys.stderr)
    run("apt-get", "-qq", "update")
    shutil.rmtree(TOOLS, ignore_errors=True)
    downloads = TOOLS / "debs"
    downloads.mkdir(parents=True)
    parts = [f"kubernetes-{part}={KUBERNETES}" for part in ("server", "node", "client")]
    parts += ["etcd", "kubernetes-helm", "crun"]
    # With a cache of its own, since tests may be using the shared one meanwhile.
    micromamba = ("env", f"CONDA_PKGS_DIRS={downloads}/conda", "micromamba")
    run(*micromamba, "create", "-y", "-q", "-p", TOOLS / "env", "-c", "conda-forge", *parts)
    run(
        "apt-get",
        "download",
        "runc",
        "busybox-static",
        "containernetworking-plugins",
        cwd=downloads,
    )
    _download_containerd(downloads)
    for package in downloads.glob("*.deb"):
        run("dpkg", "-x", package, TOOLS / "root")
    shutil.rmtree(downloads)
    _DONE.touch()


def _download_containerd(folder: Path) -> None:
    """Debian 12's has no CDI. Debian 13's runs on both, so fetch it with private apt lists."""
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "sources.list").write_text(
        f"deb [signed-by={_DEBIAN_KEYS}] {debian_mirror()} trixie main\n"
    )
    settings = {
        "Dir::Etc::sourcelist": folder / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "Dir::State::lists": folder / "lists",
        "Dir::Cache": folder,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "download", "containerd", cwd=folder)
