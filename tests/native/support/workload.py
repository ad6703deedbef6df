"""Evaluates each line of input against the driver, and prints the result. Run as a script.

It works on real and simulated cards alike. A call that fails returns its error, negated.
"""

import bisect
import collections
import ctypes
import os
import random
import socket
import struct
import sys
import time
from contextlib import suppress

RECORDED = collections.deque()
MIB = 1 << 20
DEVICE, HOST_NUMA = 1, 3
cuda = ctypes.CDLL("libcuda.so.1")

# `spin` counts only short steps of the clock, so time that it is switched out does not count.
PTX = """
.version 7.0
.target sm_70
.address_size 64
.visible .global .b8 table[%(table)d];
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 left, before, now, step;
    .reg .pred short_step, more;
    ld.param.u64 left, [nanoseconds];
    mov.u64 before, %%globaltimer;
again:
    mov.u64 now, %%globaltimer;
    sub.u64 step, now, before;
    mov.u64 before, now;
    setp.lt.u64 short_step, step, 50000;
    @short_step sub.s64 left, left, step;
    setp.gt.s64 more, left, 0;
    @more bra again;
    ret;
}
.visible .entry hungry(.param .u64 place) {
    .local .b8 scratch[%(local)d];
    .reg .u64 at, address;
    .reg .u16 value;
    ld.param.u64 at, [place];
    mov.u64 address, scratch;
    add.u64 address, address, at;
    st.local.u8 [address], 1;
    ld.local.u8 value, [scratch];
    st.global.u8 [table], value;
    ret;
}
"""


def handle(number):
    return ctypes.c_uint64(number)


def call(name, *arguments):
    """Passes every int as 64 bits, which also serves for narrower parameters."""
    return -getattr(cuda, name)(*(handle(a) if isinstance(a, int) else a for a in arguments))


def out(name, *arguments):
    """Calls a function whose first argument is its result."""
    value = handle(0)
    return call(name, ctypes.byref(value), *arguments) or value.value


def packed(layout, *values, size=256):
    return ctypes.create_string_buffer(struct.pack(layout, *values), size)


def retain(device=0):
    cuda.cuInit(0)
    context = out("cuDevicePrimaryCtxRetain", device)
    if context > 0:
        call("cuCtxSetCurrent", context)
    return context


def create(device=0):
    cuda.cuInit(0)
    return out("cuCtxCreate_v2", 0, device)


def green(device=0):
    cuda.cuInit(0)
    resource = packed("", size=4096)
    call("cuDeviceGetDevResource", device, resource, 1)
    return out("cuGreenCtxCreate", out("cuDevResourceGenerateDesc", resource, 1), device, 1)


def green_stream(device=0):
    return out("cuGreenCtxStreamCreate", green(device), 1, 0)


def cuda_uuids():
    """Of the devices in CUDA's order, without `GPU-` or dashes."""
    error, name = cuda.cuInit(0), packed("", size=16)
    count = 0 if error else out("cuDeviceGetCount")
    return [call("cuDeviceGetUuid_v2", name, at) or name.raw.hex() for at in range(count)]


def sync():
    return call("cuCtxSynchronize")


def alloc(size):
    return out("cuMemAlloc_v2", size)


def managed(size):
    return out("cuMemAllocManaged", size, 1)


def pitched(width, height):
    return out("cuMemAllocPitch_v2", ctypes.byref(handle(0)), width, height, 4)


def free(pointer):
    return cuda.cuMemFree_v2(handle(pointer))


def new_stream():
    return out("cuStreamCreate", 1)


def new_pool(device=0, keep=2**64 - 1):
    pool = out("cuMemPoolCreate", packed("4i", 1, 0, DEVICE, device))
    call("cuMemPoolSetAttribute", pool, 4, ctypes.byref(handle(keep)))
    return pool


def physical(size, device=0, place=DEVICE, shareable=0):
    return out("cuMemCreate", size, packed("4i", 1, shareable, place, device), 0)


def mapped(size, *handles):
    """The address at which they now lie, one after another."""
    start = out("cuMemAddressReserve", size * len(handles), 0, 0, 0)
    for at, each in enumerate(handles):
        assert call("cuMemMap", start + at * size, size, 0, each, 0) == 0
    return start


def array(width, height, depth=0, levels=0):
    """Of floats."""
    shape = packed("3Q3I", width, height, depth, 0x20, 1, 0)
    if levels:
        return out("cuMipmappedArrayCreate", shape, levels)
    if depth:
        return out("cuArray3DCreate_v2", shape)
    return out("cuArrayCreate_v2", packed("2Q2I", width, height, 0x20, 1))


def image(table=1, local=1):
    return (PTX % {"table": table, "local": local}).encode()


def module(**sizes):
    return out("cuModuleLoadData", image(**sizes))


def function(name="spin", **sizes):
    return out("cuModuleGetFunction", module(**sizes), name.encode())


def library_kernel(name="spin", **sizes):
    library = out("cuLibraryLoadData", image(**sizes), None, None, 0, None, None, 0)
    return out("cuLibraryGetKernel", library, name.encode())


def launcher(kernel, argument=0, stream=0, way="cuLaunchKernel"):
    """A function that launches the kernel once."""
    value = handle(argument)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(value))
    arguments.value = value
    if way == "cuGraphLaunch":
        side = new_stream()
        given = (handle(captured(side, launcher(kernel, argument, side))), handle(stream))
    elif "Ex" in way:
        config = packed("7IQ", 1, 1, 1, 1, 1, 1, 0, stream)
        given = (config, handle(kernel), arguments, None)
    else:
        given = (handle(kernel), 1, 1, 1, 1, 1, 1, 0, handle(stream), arguments, None)
    launch = getattr(cuda, way)
    return lambda: -launch(*given)


def captured(stream, work):
    """An instantiated graph of what `work` puts into the stream."""
    graph = handle(0)
    assert call("cuStreamBeginCapture_v2", stream, 0) == 0
    work()
    error = call("cuStreamEndCapture", stream, ctypes.byref(graph))
    return error or out("cuGraphInstantiateWithFlags", graph, 0)


def busy_graph(size, nanoseconds):
    """An instantiated graph that holds `size` while a kernel runs."""
    stream = new_stream()
    launch = launcher(function(), nanoseconds, stream)

    def work():
        pointer = out("cuMemAllocAsync", size, stream)
        launch()
        call("cuMemFreeAsync", pointer, stream)

    return captured(stream, work)


def graph_of(size, times=1, frees=True, device=0):
    """A graph that allocates `size`, and frees it, so many times over. Also the last address."""
    graph, last, count = out("cuGraphCreate", 0), handle(0), 0
    for _ in range(times):
        node = packed("4i72x3Q", 1, 0, DEVICE, device, 0, 0, size)
        last.value = out("cuGraphAddMemAllocNode", graph, ctypes.byref(last), count, node)
        (pointer,), count = struct.unpack_from("Q", node, 112), 1
        if frees:
            last.value = out("cuGraphAddMemFreeNode", graph, ctypes.byref(last), 1, pointer)
    return graph, pointer


def take(way, size, device=0):
    """Takes about `size` bytes. Returns the calls that give them back, or the error."""
    trim_graphs = [("cuCtxSynchronize",), ("cuDeviceGraphMemTrim", device)]
    rows = -(-size // (64 * 1024))
    if way in ("alloc", "managed", "pitched"):
        got = pitched(size // 7 + 1, 7) if way == "pitched" else globals()[way](size)
        undo = [("cuMemFree_v2", got)]
    elif way in ("async", "async_ptsz"):
        suffix = way.removeprefix("async")
        got = out(f"cuMemAllocAsync{suffix}", size, 0)
        undo = [(f"cuMemFreeAsync{suffix}", got, 0), ("cuCtxSynchronize",)]
    elif way == "pool":
        pool = new_pool(device)
        got = out("cuMemAllocFromPoolAsync", size, pool, 0)
        undo = [("cuMemFreeAsync", got, 0), ("cuCtxSynchronize",), ("cuMemPoolDestroy", pool)]
    elif way in ("virtual", "mapped"):
        size = -(-size // (2 * MIB)) * 2 * MIB
        got = physical(size, device)
        undo = [("cuMemRelease", got)]
        if way == "mapped" and got > 0:
            start = mapped(size, got)
            run(undo)
            undo = [("cuMemUnmap", start, size), ("cuMemAddressFree", start, size)]
    elif way in ("array", "array3d"):
        got = array(16384, rows) if way == "array" else array(512, 512, -(-size // MIB))
        undo = [("cuArrayDestroy", got)]
    elif way == "mipmap":
        got = array(16384, -(-rows * 3 // 4), levels=4)
        undo = [("cuMipmappedArrayDestroy", got)]
    elif way == "graph_uploaded_at_once":
        got = out("cuGraphInstantiateWithParams", graph_of(size, device=device)[0], packed("Q", 2))
        undo = [("cuGraphExecDestroy", got), *trim_graphs]
    else:
        graph, pointer = graph_of(size, frees=way != "graph_kept", device=device)
        ready = out("cuGraphInstantiateWithFlags", graph, 0)
        use = "cuGraphUpload" if way == "graph_upload" else "cuGraphLaunch"
        got = min(ready, 0) or call(use, ready, 0)
        undo = [("cuCtxSynchronize",), ("cuMemFree_v2", pointer)] if way == "graph_kept" else []
        undo += [("cuGraphExecDestroy", ready), *trim_graphs]
        if got < 0 < ready:
            call("cuGraphExecDestroy", ready)
    return got if got < 0 else undo


def grow(way, size):
    """Makes the driver take at least `size` bytes without being asked for them."""
    per_thread = -(-size // 65536 // 16) * 16
    if way == "module":
        return min(function(table=size), 0)
    if way == "library":
        return launcher(library_kernel(table=size))() or sync()
    if way == "local_memory":
        return launcher(function("hungry", local=per_thread))() or sync()
    return call("cuCtxSetLimit", 0, per_thread)


def run(calls):
    return [error for each in calls if (error := call(*each))]


def share_of_card(nanoseconds, start, end, way="cuLaunchKernel", unit=None, stream=0):
    """Launches without pause, and gives the percent of the time between two times of day that its
    kernels ran. `unit` is what one really takes."""
    launch = launcher(function(), nanoseconds, stream, way)
    batch = range(max(1, 1_000_000 // nanoseconds))

    def until(moment):
        count = 0
        while time.time() < moment:
            for _ in batch:
                assert launch() == 0
            count += len(batch)
        assert sync() == 0
        return count, time.time()

    _, began = until(start)
    count, ended = until(end)
    until(ended + 1)  # so that a neighbour is not left alone while it is still counting
    return 100 * count * (unit or nanoseconds) / 1e9 / (ended - began)


def share_with_kernels_of(lengths, start, end):
    """The same with one kernel whose length is drawn from `lengths`. It waits for each."""
    kernel, draw, ran = function(), random.Random(os.getpid()).choice, 0
    launches = [(length, launcher(kernel, length)) for length in lengths]
    while (now := time.time()) < end + 1:
        length, launch = draw(launches)
        assert (launch(), sync()) == (0, 0)
        ran += length * (start <= now < end)
    return 100 * ran / 1e9 / (end - start)


def share_between(nanoseconds, start, end, depth=None, pause=0):
    """As share_of_card, but it learns from events what has run, so its queue need never be empty.
    With a `depth`, it waits after so many kernels, and then rests for `pause`."""
    launch, batch = launcher(function(), nanoseconds), depth or max(1, 2_000_000 // nanoseconds)
    origin, began, events = recorded(synced=True), time.time(), []
    while time.time() < end + 1:
        for _ in range(batch):
            assert launch() == 0
        events.append(recorded(synced=depth))
        if pause:
            time.sleep(pause)
    assert sync() == 0
    ends = [began + seconds_between(origin, each) for each in events]
    first, last = (min(bisect.bisect(ends, at), len(ends) - 1) for at in (start, end))
    return 100 * (last - first) * batch * nanoseconds / 1e9 / (ends[last] - ends[first])


def recorded(synced):
    """An event after all that has been launched. The simulator keeps only the latest events'
    times, so older ones are looked at in good time."""
    RECORDED.append(event := out("cuEventCreate", 0))
    assert call("cuEventRecord", event, 0) == 0
    assert not synced or sync() == 0
    while RECORDED and call("cuEventQuery", RECORDED[0]) == 0:
        RECORDED.popleft()
    return event


def seconds_between(start, end):
    elapsed = ctypes.c_float()
    assert call("cuEventElapsedTime", ctypes.byref(elapsed), start, end) == 0
    return elapsed.value / 1000


def seconds_until_share(nanoseconds, percent):
    """Launches for 1.5 s. How soon did the first 200 ms begin in which it had that share?"""
    launch, origin = launcher(function(), nanoseconds), recorded(synced=True)
    events, end = [], time.time() + 1.5
    while time.time() < end:
        assert launch() == 0
        events.append(recorded(synced=False))
    assert sync() == 0
    ends = [0, *(seconds_between(origin, each) for each in events)]
    count = round(0.2e9 * percent / 100 / nanoseconds)
    return next((a for a, b in zip(ends, ends[count:], strict=False) if b - a <= 0.2), ends[-1])


def longest_wait(nanoseconds, percent, end):
    """In seconds, of the launches that it takes to use so much of the card at an even pace."""
    launch, longest, due = launcher(function(), nanoseconds), 0, time.time()
    while due < end:
        time.sleep(max(0, due - time.time()))
        due += nanoseconds / 1e7 / percent
        began = time.monotonic()
        assert launch() == 0
        longest = max(longest, time.monotonic() - began)
    return longest


def kernel_nanoseconds(nanoseconds):
    launch, count = launcher(function(), nanoseconds), 1_000_000_000 // nanoseconds
    launch(), sync()
    start = time.perf_counter_ns()
    [launch() for _ in range(count)], sync()
    return (time.perf_counter_ns() - start) / count


def between_events(nanoseconds):
    """The milliseconds that two events show round one kernel."""
    launch, elapsed = launcher(function(), nanoseconds), ctypes.c_float()
    start, end = out("cuEventCreate", 0), out("cuEventCreate", 0)
    launch(), call("cuEventRecord", start, 0), launch(), call("cuEventRecord", end, 0), sync()
    assert call("cuEventElapsedTime", ctypes.byref(elapsed), start, end) == 0
    return elapsed.value


def seconds_of(work):
    began = time.perf_counter()
    assert (error := work()) == 0, f"CUDA error {-error}"
    return time.perf_counter() - began


def export_pointer(pointer):
    name = packed("", size=64)
    return call("cuIpcGetMemHandle", name, pointer) or name.raw


def import_pointer(name):
    class Name(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_char * 64)]

    return out("cuIpcOpenMemHandle_v2", Name.from_buffer_copy(name), 1)


def export_physical(memory, path):
    descriptor = out("cuMemExportToShareableHandle", memory, 1, 0)
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(path)
        socket.send_fds(channel, [b"."], [descriptor])
    os.close(descriptor)


def import_physical(path):
    """Prints an empty result once it is listening."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        print(None, flush=True)
        (descriptor,) = socket.recv_fds(listener.accept()[0], 1, 1)[1]
    memory = out("cuMemImportFromShareableHandle", descriptor, 1)
    os.close(descriptor)
    return memory


def info():
    """Used and total MiB, as CUDA tells them."""
    total = handle(0)
    free_bytes = out("cuMemGetInfo_v2", ctypes.byref(total))
    return (total.value - free_bytes) / MIB, total.value / MIB


def nvml_card(index):
    import pynvml

    pynvml.nvmlInit()
    return pynvml, pynvml.nvmlDeviceGetHandleByIndex(index)


def nvml(index=0):
    """Used and total MiB, and what each process holds."""
    pynvml, card = nvml_card(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2)
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    held = {each.pid: (each.usedGpuMemory or 0) / MIB for each in processes}
    return memory.used / MIB, memory.total / MIB, held


def uuid(index=0):
    pynvml, card = nvml_card(index)
    return pynvml.nvmlDeviceGetUUID(card)


def samples(index=0):
    """Each process's percent of the last second."""
    pynvml, card = nvml_card(index)
    with suppress(pynvml.NVMLError_NotFound):
        found = pynvml.nvmlDeviceGetProcessUtilization(card, time.time_ns() // 1000 - 1_000_000)
        return {each.pid: each.smUtil for each in found}
    return {}


def single_samples(count, index=0):
    """The card's next samples, one by one: its percent, and that of each pid that is named."""
    pynvml, card = nvml_card(index)
    found, last = [], time.time_ns() // 1000
    while len(found) < count:
        time.sleep(0.01)
        named = {}
        with suppress(pynvml.NVMLError_NotFound):
            whole = pynvml.nvmlDeviceGetSamples(card, pynvml.NVML_GPU_UTILIZATION_SAMPLES, last)[1]
            with suppress(pynvml.NVMLError_NotFound):
                each = pynvml.nvmlDeviceGetProcessUtilization(card, last)
                named = {one.pid: one.smUtil for one in each}
            if len(whole) == 1 and time.time_ns() // 1000 - whole[0].timeStamp < 100_000:
                found.append((whole[0].sampleValue.uiVal, named))
            last = max(one.timeStamp for one in whole)
    return found


def sample_times(index=0):
    pynvml, card = nvml_card(index)
    _, found = pynvml.nvmlDeviceGetSamples(card, pynvml.NVML_GPU_UTILIZATION_SAMPLES, 0)
    return [each.timeStamp for each in found]


def cgroup_limits(path, index=0):
    """The soft limit, the hard limit and the bytes in use, or NVML's error."""
    pynvml, card = nvml_card(index)
    found = pynvml.c_nvmlGetMemoryLimits_v1_t(nameSpace=path.encode())
    ask = pynvml._nvmlGetFunctionPointer("nvmlDeviceGetMemoryLimits_v1")
    return ask(card, ctypes.byref(found)) or (found.softLimit, found.hardLimit, found.currentUsed)


def set_cgroup_limits(path, soft, hard, index=0):
    pynvml, card = nvml_card(index)
    limits = pynvml.c_nvmlSetMemoryLimits_v1_t(path.encode(), soft, hard)
    ask = pynvml._nvmlGetFunctionPointer("nvmlDeviceSetMemoryLimits_v1")
    return ask(card, ctypes.byref(limits))


def looked_up(name, version, flags):
    place = handle(0)
    call("cuGetProcAddress_v2", name.encode(), ctypes.byref(place), version, flags, 0)
    return place.value


def exported_by_limiter(name):
    with suppress(AttributeError):  # the driver has no such call, so neither has the limiter
        found = getattr(ctypes.CDLL(os.environ["LD_PRELOAD"]), name)
        return ctypes.cast(found, ctypes.c_void_p).value


def bypass_limiter():
    """From now on, calls go straight to the driver, as they would from a private loader."""
    find = ctypes.CDLL("libdl.so.2").dlsym
    find.restype, library = ctypes.c_void_p, handle(cuda._handle)

    class Driver:
        def __getattr__(self, name):
            return ctypes.CFUNCTYPE(ctypes.c_int)(find(library, name.encode()))

    globals()["cuda"] = Driver()


def getenv(name):
    """As the C library has it. os.environ is a copy."""
    return ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))(name)


def bare_clone():
    """Unlike fork, this runs no handlers of the C library's."""
    number = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
    return ctypes.PyDLL(None).syscall(number, 17, 0, 0, 0, 0)


def in_forked_child(function, fork=os.fork):
    reader, writer = os.pipe()
    if (pid := fork()) == 0:
        os.write(writer, repr(function()).encode())
        os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    return os.read(reader, 1000).decode()


def start_again():
    print(None, flush=True)
    os.execv(sys.executable, [sys.executable, __file__])


def daemonise():
    os.closerange(3, 100)
    return [os.open(os.devnull, os.O_RDWR) for _ in range(10)]


if __name__ == "__main__":
    for line in sys.stdin:
        print(repr(eval(line)), flush=True)
