import os

import pytest

from testbed import tools
from testbed.deployment import Deployment
from testbed.layouts import SHARING
from tests.end_to_end.api import Audit, connected


@pytest.fixture(scope="package")
def running_cluster(request):
    """A module that wants other nodes gives their layout as this fixture's parameter."""
    if reason := tools.missing():
        if os.environ.get("CI"):
            pytest.fail(f"under CI the cluster tests must run, but {reason}")
        pytest.skip(reason)
    layout = getattr(request, "param", SHARING)
    deployment = Deployment(os.environ.get("TEST_CLUSTER", "test"), layout, thrifty=True)
    if os.environ.get("TEST_IMAGE") == "dockerfile":
        deployment.use_dockerfiles_image()
    cluster = deployment.cluster
    cluster.down()
    try:
        deployment.up()
        with connected(deployment, "proxy") as kube:
            yield kube
    finally:
        cluster.down()


@pytest.fixture
def audit(running_cluster):
    """Every cluster test runs under it."""
    watcher = Audit(running_cluster.cluster)
    watcher.start()
    yield watcher
    watcher.finish()


@pytest.fixture
def kube(running_cluster, audit):
    before = running_cluster.deployment.logs()
    yield running_cluster
    after = running_cluster.deployment.logs()
    written = [text.removeprefix(before.get(path, "")) for path, text in after.items()]
    print(*filter(None, written), sep="\n")
    running_cluster.deployment.ensure_running()
    running_cluster.clear()
    assert not any("Traceback" in text for text in written)
