"""Stands in for NVIDIA's device plugin, which needs real cards: `old_plugin.py UUID...` on a node.

Like it, this offers whole cards as `nvidia.com/gpu` under their UUIDs, and records nothing.
"""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from gpuslice.agent.device_plugin.proto import device_plugin_pb2 as messages

FOLDER = "/var/lib/kubelet/device-plugins"
_RESOURCE = "nvidia.com/gpu"


def _cards(*_: object) -> Iterator[bytes]:
    slots = [messages.Slot(id=uuid, health="Healthy") for uuid in sys.argv[1:]]
    yield messages.Slots(slots=slots).SerializeToString()
    threading.Event().wait()


def _allocate(request: bytes, _: object) -> bytes:
    handovers = [
        messages.Handover(
            cdi_devices=[messages.CdiDevice(name=f"{_RESOURCE}={uuid}") for uuid in container.ids]
        )
        for container in messages.AllocateRequest.FromString(request).containers
    ]
    return messages.AllocateResponse(containers=handovers).SerializeToString()


def main() -> None:
    methods: dict[str, Any] = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(_cards),
        "Allocate": grpc.unary_unary_rpc_method_handler(_allocate),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    server.add_insecure_port(f"unix://{FOLDER}/old.sock")
    server.start()
    hello = messages.Registration(version="v1beta1", socket_name="old.sock", resource=_RESOURCE)
    options = [("grpc.default_authority", "localhost")]
    with grpc.insecure_channel(f"unix://{FOLDER}/kubelet.sock", options) as channel:
        register: Any = channel.unary_unary("/v1beta1.Registration/Register")
        register(hello.SerializeToString())
    server.wait_for_termination()


if __name__ == "__main__":
    main()
