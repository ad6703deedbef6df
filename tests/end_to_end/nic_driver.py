"""Another DRA driver on a node, whose devices add nothing to a container."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from benchmarks.support import fleet
from gpuslice.agent.dra.proto import dra_pb2 as messages
from gpuslice.agent.dra.server import PLUGIN, REGISTRATION
from testbed.host import wait_for
from tests.end_to_end.claims import DRA

NIC = "nic.example.com"


@contextmanager
def nic_driver(kube, node):
    """Yields the names of the claims that kubelet has had it prepare."""
    prepared, registrations = [], []

    def prepare(request, _):
        prepared.extend(claim.name for claim in request.claims)
        return messages.PrepareResponse(claims={c.uid: messages.Prepared() for c in request.claims})

    def unprepare(request, _):
        done = {claim.uid: messages.Unprepared() for claim in request.claims}
        return messages.UnprepareResponse(claims=done)

    def info(*_):
        return messages.PluginInfo(type="DRAPlugin", name=NIC, supported_versions=["v1.DRAPlugin"])

    def notify(status, _):
        registrations.append(status.registered)
        return messages.Empty()

    def unary(method, shape):
        return grpc.unary_unary_rpc_method_handler(
            method, shape.FromString, lambda reply: reply.SerializeToString()
        )

    services = {
        REGISTRATION: {
            "GetInfo": unary(info, messages.Empty),
            "NotifyRegistrationStatus": unary(notify, messages.RegistrationStatus),
        },
        PLUGIN: {
            "NodePrepareResources": unary(prepare, messages.Claims),
            "NodeUnprepareResources": unary(unprepare, messages.Claims),
        },
    }
    handlers = [grpc.method_handlers_generic_handler(*each) for each in services.items()]
    server = grpc.server(ThreadPoolExecutor(2), handlers)
    # By way of the node's root, since a socket's path may have only 107 bytes.
    root = f"/proc/{kube.cluster.daemon(node).worker()}/root"
    server.add_insecure_port(f"unix://{root}/var/lib/kubelet/plugins_registry/nic.sock")
    server.start()
    devices = fleet.slice_of(0, NIC, devices=4)
    devices["spec"]["nodeName"] = devices["spec"]["pool"]["name"] = node
    try:
        wait_for(lambda: any(registrations), "kubelet to register the NICs' driver")
        kube.http.post(f"{DRA}/deviceclasses", json=fleet.class_of(NIC)).raise_for_status()
        kube.http.post(f"{DRA}/resourceslices", json=devices).raise_for_status()
        yield prepared
    finally:
        kube.clear()
        server.stop(0).wait()
        kube.http.delete(f"{DRA}/deviceclasses/{NIC}")
        kube.http.delete(f"{DRA}/resourceslices/{devices['metadata']['name']}")
