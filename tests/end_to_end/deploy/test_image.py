"""What is in the Dockerfile's image. `make test-image` builds it first."""

import json
import os
import shutil

import pytest

from gpuslice.agent.container.injection import ByDevices
from gpuslice.core.model.grants import Grant
from gpuslice.simulator.machine import driver_library
from testbed.dockerfile import IMAGE, buildah
from testbed.host import ClusterError, run
from tests.builders import cards

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.environ.get("TEST_IMAGE") != "dockerfile", reason="run make test-image"),
]


@pytest.fixture(scope="module")
def inside():
    container = run(*buildah("from", "--pull-never", IMAGE)).strip()
    yield lambda *command, flags=(): run(*buildah("run", *flags, container, "--", *command))
    run(*buildah("rm", container))


def test_it_runs_as_nobody_in_particular_with_every_module_and_no_compiler(inside):
    assert inside("id", "-u") == "65532\n"
    assert inside("sh", "-c", "command -v gcc; echo $PIP_CERT") == "\n"
    inside(
        "python",
        "-c",
        "import gpuslice, importlib, pkgutil\n"
        "for each in pkgutil.walk_packages(gpuslice.__path__, 'gpuslice.'):\n"
        "    each.name.endswith(('__main__', '.tenant')) or importlib.import_module(each.name)",
    )


def test_passthrough_has_names_for_old_and_new_cards(inside):
    code = (
        "import json; from gpuslice.agent.device_plugin.passthrough import resource_names\n"
        "print(json.dumps(resource_names(None, [])))"
    )
    names = json.loads(inside("python", "-c", code))
    assert names["20b0"] == "GA100_A100_SXM4_40GB"
    assert "H200" in names["2335"]


def test_on_gke_an_image_that_does_not_look_in_the_drivers_folder_finds_it(inside, tmp_path):
    """This image is one such, as CUDA's of 12.8.1 are."""
    (tmp_path / "lib64").mkdir()
    shutil.copy(driver_library("libnvidia-ml.so.1"), tmp_path / "lib64/libnvidia-ml.so.580.65.06")
    (tmp_path / "lib64/libnvidia-ml.so.1").symlink_to("libnvidia-ml.so.580.65.06")
    (card,) = cards(8000, minor=0)
    grant = Grant(container="main", uuid=card.uuid, index=0, memory_mib=1000)
    mounts = ByDevices(tmp_path).give((grant,), [card]).mounts
    flags = [f"--volume={each.host_path}:{each.container_path}:ro" for each in mounts]
    load = ("python", "-c", "import ctypes; ctypes.CDLL('libnvidia-ml.so.1').nvmlInit_v2")
    with pytest.raises(ClusterError, match="cannot open shared object"):
        inside(*load, flags=flags[:1])
    inside(*load, flags=flags)
