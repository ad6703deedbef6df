"""A small CUDA program that knows nothing of gpuslice and needs only the standard library.

For each number on standard input it allocates that many MiB, then prints what it sees as JSON.
"""

import ctypes
import json
import os
import sys
import uuid
from typing import Any

MIB = 1 << 20
OUT_OF_MEMORY = 2


class Cuda:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)
        count = ctypes.c_int()
        self._call("cuDeviceGetCount", ctypes.byref(count))
        self.devices = range(count.value)
        self._contexts = [ctypes.c_void_p() for _ in self.devices]
        for device, context in enumerate(self._contexts):
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)

    def allocate(self, device: int, mib: int) -> int:
        """The pointer, or 0 if there is no room."""
        self._call("cuCtxSetCurrent", self._contexts[device])
        pointer, size = ctypes.c_uint64(), ctypes.c_size_t(mib * MIB)
        return 0 if self._call("cuMemAlloc_v2", ctypes.byref(pointer), size) else pointer.value

    def look(self, device: int) -> dict[str, Any]:
        self._call("cuCtxSetCurrent", self._contexts[device])
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        name = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid_v2", name, device)
        return {
            "uuid": f"GPU-{uuid.UUID(bytes=name.raw)}",
            "total_mib": total.value // MIB,
            "used_mib": (total.value - free.value) // MIB,
        }

    def _call(self, name: str, *arguments: object) -> int:
        result: int = getattr(self._driver, name)(*arguments)
        if result and (result, name) != (OUT_OF_MEMORY, "cuMemAlloc_v2"):
            sys.exit(f"{name} failed with CUDA error {result}")
        return result


if __name__ == "__main__":
    cuda = Cuda()
    for line in sys.stdin:
        allowed = int(line) == 0 or bool(cuda.allocate(0, int(line)))
        print(json.dumps({"allowed": allowed, "pid": os.getpid(), **cuda.look(0)}), flush=True)
