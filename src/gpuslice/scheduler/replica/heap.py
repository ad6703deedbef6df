"""Giving back the memory that outages and bursts leave behind."""

import asyncio
import ctypes
import gc
import time
from typing import NoReturn

from gpuslice.kube.api import Api

_ROUND_SECONDS = 5.0
_REST_FACTOR = 100  # so a large cluster's collections take a hundredth of the time at most


async def keep_tidy(api: Api) -> NoReturn:
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
    seen, rest_until = 0, 0.0
    while True:
        await asyncio.sleep(_ROUND_SECONDS)
        # A call that gets no answer leaves its tracebacks, and at times its connection, in a cycle.
        # With our high threshold, the collector would let megabytes of those pile up.
        if api.unanswered != seen and (began := time.monotonic()) >= rest_until:
            seen = api.unanswered
            gc.collect()
            rest_until = began + _REST_FACTOR * (time.monotonic() - began)
        # Each TLS connection and read takes 256 KiB of the heap, and uses little of it. As those
        # blocks move about, ever more free pages stay resident.
        if trim is not None:
            trim(ctypes.c_size_t(0))
