"""The real Dockerfile, built by buildah on stand-ins for its base images.

There is no registry, so mmdebstrap makes each base from the Debian release and with the kinds of
package that the real one has. The bases are kept for the next build.
"""

import sys
from pathlib import Path

from testbed import tools
from testbed.host import BUILD, CHECKOUT, Command, run

TAG = "dockerfile"
IMAGE = f"localhost/gpuslice:{TAG}"
FOLDER = BUILD / "dockerfile"
ARCHIVE = FOLDER / "gpuslice.tar"

_PYTHON = ("python3-venv", "python-is-python3", "ca-certificates")
_BASES = {
    "python:3.11-bookworm": ("bookworm", (*_PYTHON, "gcc", "libc6-dev")),
    "python:3.11-slim-bookworm": ("bookworm", _PYTHON),
    "debian:trixie-slim": ("trixie", ()),
}
_TRUSTED = "/etc/ssl/certs/ca-certificates.crt"


def buildah(*arguments: str | Path) -> Command:
    """With a store of its own, which needs nothing of the kernel."""
    store = (f"--root={FOLDER}/store", f"--runroot={FOLDER}/run", "--storage-driver=vfs")
    return ["env", "BUILDAH_ISOLATION=chroot", "buildah", *store, *arguments]


def build() -> None:
    tools.install_on_host({"buildah": "buildah", "mmdebstrap": "mmdebstrap"})
    FOLDER.mkdir(parents=True, exist_ok=True)
    have = run(*buildah("images", "--format={{.Name}}:{{.Tag}}")).split()
    for name, (release, packages) in _BASES.items():
        if f"localhost/{name}" not in have:
            _make_base(name, release, packages)
    print("Building the Dockerfile", file=sys.stderr)
    # pip in the build trusts whom this machine trusts, and the image keeps nothing of that.
    trust = f"--volume={_TRUSTED}:{_TRUSTED}:ro"
    run(*buildah("build", "--pull-never", trust, f"--tag={IMAGE}", CHECKOUT))
    ARCHIVE.unlink(missing_ok=True)
    run(*buildah("push", IMAGE, f"docker-archive:{ARCHIVE}:{IMAGE}"))
    run(*buildah("rmi", "--prune"))


def _make_base(name: str, release: str, packages: tuple[str, ...]) -> None:
    print(f"Making a stand-in for {name}", file=sys.stderr)
    files = FOLDER / "base.tar"
    included = [f"--include={each}" for each in packages]
    run("mmdebstrap", "--variant=apt", *included, release, files, tools.debian_mirror())
    container = run(*buildah("from", "scratch")).strip()
    run(*buildah("add", container, files, "/"))
    variables = ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]
    variables += [f"PIP_CERT={_TRUSTED}"] if "gcc" in packages else []
    run(*buildah("config", *(f"--env={each}" for each in variables), container))
    run(*buildah("commit", "--rm", container, f"localhost/{name}"))
    files.unlink()
