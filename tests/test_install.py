"""`gpuslice demo`, installed outside the checkout as a user would install it."""

import shutil
import sys
import zipfile

import pytest

from testbed import installed
from testbed.host import run
from tests.conftest import CHECKOUT

STORY = [
    "notebook is on card 0",
    "trainer is on card 0",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "trainer asks for 3072 MiB more: granted",
    "is number 1 in the queue.\n     It wants 8192 MiB",
    "inside 4510 MiB, on the host 4510 MiB",
]


@pytest.fixture
def repository(tmp_path):
    """The working tree's sources, committed, and with nothing built."""
    copy = tmp_path / "repository"
    for folder in ("src", "native"):
        shutil.copytree(CHECKOUT / folder, copy / folder, ignore=shutil.ignore_patterns("_native"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-m", "Sources", cwd=copy)
    return copy


def assert_the_demo_runs(source, folder):
    environment = folder / "with space"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    pip = (sys.executable, "-m", "pip", "--python", environment / "bin/python")
    run(*pip, "install", "--no-compile", source)
    shutil.rmtree(folder / "repository", ignore_errors=True)
    printed = run(environment / "bin/gpuslice", "demo", cwd=environment)
    assert [line for line in STORY if line not in printed] == []


def test_from_a_wheel_built_from_the_source_archive(tmp_path):
    wheel = installed.wheel()
    assert wheel.match("gpuslice-*-py3-none-linux_*.whl")
    native = {name for name in zipfile.ZipFile(wheel).namelist() if ".so" in name}
    assert len(native) == 3
    assert_the_demo_runs(wheel, tmp_path)


@pytest.mark.long
def test_from_a_git_url(repository):
    assert_the_demo_runs(f"git+{repository.as_uri()}", repository.parent)
