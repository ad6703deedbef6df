"""The commands in the README and the docs, the examples, and the links between pages."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.conftest import CHECKOUT, gpuslice

PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted((CHECKOUT / "docs").glob("*.md"))]
# Their examples show an oversold card, or a pod that waits or is evicted.
SAY_NO = ("hami-dump.yaml", "batch/upscaler-0", "examples/cluster.yaml examples/teams.yaml")
# One serves until it is stopped, and has its own tests. The others need the reader's own files.
NOT_HERE = ("dashboard", "app.py", "--cdi-dir")


def commands_in(page, program):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(f"{program} ")]


def runnable():
    for page in PAGES:
        for words in commands_in(page, "gpuslice"):
            line = shlex.join(words)
            if page.name == "README.md" or (
                "examples/" in line and not any(map(line.count, NOT_HERE))
            ):
                yield line


@pytest.mark.parametrize("line", dict.fromkeys(runnable()))
def test_a_command_runs_as_written(line, tmp_path):
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = gpuslice(*shlex.split(line)[1:], cwd=tmp_path, env={"PATH": path, "HOME": str(tmp_path)})
    assert done.returncode == any(map(line.count, SAY_NO)), done.stderr
    assert done.stdout.strip()


def test_every_example_is_run_and_every_target_of_make_exists():
    lines = " ".join(runnable())
    assert [path.name for path in (CHECKOUT / "examples").iterdir() if path.name not in lines] == []
    named = set(
        re.findall(r"(?:^|`)make ([a-z][-a-z0-9]+)", "".join(map(Path.read_text, PAGES)), re.M)
    )
    assert named <= set(re.findall(r"^([-a-z0-9]+):", (CHECKOUT / "Makefile").read_text(), re.M))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^-\w ]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", ["architecture", "internals"])
def test_the_source_files_that_a_page_names_exist(name):
    named = re.findall(r"`([\w/]+/[\w.]+\.(?:py|c))`", (CHECKOUT / f"docs/{name}.md").read_text())
    roots = (CHECKOUT, CHECKOUT / "src/gpuslice")
    assert named
    assert [path for path in named if not any((root / path).is_file() for root in roots)] == []
