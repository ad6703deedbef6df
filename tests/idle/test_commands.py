"""The command that comes with a suggested size."""

import subprocess

import pytest

from gpuslice.kube.objects import ContainerStatus
from tests.builders import container, node, pod
from tests.views.dumps import Dump
from tests.views.overview.test_top import tenants, text

LITTLE = {"used_mib": 800, "peak_mib": 800, "seconds": 3600}


def suggested(folder, made, has_started=True):
    dump = Dump(node(16000))
    running = dump.run(made, **LITTLE)
    running.status.container_statuses = [ContainerStatus(container_id="c://1")] * has_started
    overview = dump.view(folder)
    assert {each.suggested_mib for each in tenants(overview)} == {1024}
    return overview


@pytest.mark.parametrize("width", [None, 60])
@pytest.mark.parametrize("name", ["nb", "n" * 45, "a b; echo $(id) 'x' `id`"])
def test_pasted_into_a_shell_it_names_the_pod_and_does_nothing_else(tmp_path, name, width):
    shown = text(suggested(tmp_path, pod(name, 8000)), width)
    pasted = shown.partition("would do.\n")[2]
    script = f'gpuslice() {{ printf "%s\\n" "$@"; }}\n{pasted}'
    words = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
    assert words == ["resize", name, "-n", "default", "--memory", "1024Mi"]
    assert max(map(len, pasted.splitlines())) <= (width or 200)


@pytest.mark.parametrize(
    ("made", "has_started"),
    [
        (pod("whole", container(gpu=1)), True),
        (pod("two", container("a", 6000), container("b", 6000)), True),
        (pod("new", 8000), False),
        (pod("--reset", 8000), True),
        (pod("a\x1b[2Jb", 8000), True),
    ],
)
def test_there_is_none_for_a_pod_that_cannot_be_resized(tmp_path, made, has_started):
    overview = suggested(tmp_path, made, has_started)
    assert {each.resize_command for each in tenants(overview)} == {None}
    assert "gpuslice resize" not in text(overview)
