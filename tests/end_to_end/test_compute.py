"""Guaranteed compute between real pods."""

import time

import pytest

from testbed.host import wait_for
from tests.builders import manifest
from tests.end_to_end.test_backstop import doing, on_card

BUSY = (
    "launcher(function(), 1)(); "
    "[time.sleep(0.1) for _ in iter(lambda: os.path.exists('/tmp/start'), True)]; "
    "start = float(open('/tmp/start').read()); "
    "share = share_between(10_000_000, start, start + 10); "
    "open('/tmp/share', 'w').write(str(share))"
)


@pytest.mark.long
def test_a_pod_that_was_there_first_yields_to_an_owner(kube):
    def shell(pod, command):
        return kube.cluster.kubectl("exec", pod, "--", "busybox", "sh", "-c", command)

    pods = {"first": {}, "owner": {"compute": 70}}
    for name, limits in pods.items():
        kube.create(manifest(name, doing(BUSY, **limits), **on_card(0)))
        wait_for(lambda name=name: kube.phases().get(name) == "Running", f"{name} to run")
    start = time.time() + 15
    for name in pods:
        shell(name, f"echo {start} >/tmp/new; mv /tmp/new /tmp/start")
    for name in pods:
        kube.report(name)
    found = [float(shell(name, "cat /tmp/share")) for name in pods]
    assert found == pytest.approx([30, 70], abs=3)
