import os
import tempfile
from pathlib import Path

import pytest

from testbed import tools
from testbed.deployment import Deployment
from testbed.host import wait_for
from testbed.layouts import SHARING
from tests.cluster.api import Audit, Kube


@pytest.fixture(scope="package")
def running_cluster(request):
    """A module that wants other nodes gives their layout as this fixture's parameter."""
    if reason := tools.missing():
        if os.environ.get("CI"):
            pytest.fail(f"under CI the cluster tests must run, but {reason}")
        pytest.skip(reason)
    deployment = Deployment("test", getattr(request, "param", SHARING))
    cluster = deployment.cluster
    cluster.down()
    try:
        deployment.up()
        with tempfile.TemporaryDirectory() as folder:
            socket = Path(folder, "api")
            cluster.start("proxy", [cluster.kubectl_script, "proxy", f"--unix-socket={socket}"])
            wait_for(socket.exists, "kubectl proxy")
            yield Kube(deployment, socket)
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
    cluster = running_cluster.cluster
    agents = (f"agent-{node}" for node in running_cluster.deployment.layout)
    logs = [cluster.daemon(name).log for name in ("gpuslice-scheduler", *agents)]
    starts = [log.stat().st_size for log in logs]
    yield running_cluster
    written = [log.read_bytes()[at:].decode() for log, at in zip(logs, starts, strict=True)]
    print(*written, sep="\n")
    running_cluster.deployment.ensure_running()
    running_cluster.clear()
    assert not any("Traceback" in text for text in written)
