"""Measures what the simulated driver can only assume: python -m tests.conformance.report FILE

A question that this machine cannot answer gets the reason, and costs no other its answer.
"""

import json
import os
import platform
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.conformance.rig import Rig

MILLISECOND = 1_000_000
CGROUPS = Path("/sys/fs/cgroup")


def machine(rig):
    card = f"nvml_card({rig.index})"
    model, driver = rig.host(
        f"[(n.nvmlDeviceGetName(c), n.nvmlSystemGetDriverVersion()) for n, c in [{card}]][0]"
    )
    found = {"card": model, "driver": driver, "linux": platform.release()}
    return {**found, "simulated": not rig.real, "context_mib": rig.context_mib}


def _running(rig, *percents, seconds):
    """Tenants that use these parts of the card, in kernels of 5 ms."""
    tenants = [rig.with_context(rig.bare()) for _ in percents]
    for tenant, percent in zip(tenants, percents, strict=True):
        tenant.send(f"longest_wait({5 * MILLISECOND}, {percent}, {time.time() + seconds})")
    time.sleep(0.5)
    return tenants


def samples_of_two_busy_tenants(rig, count=60):
    tenants = _running(rig, 50, 50, seconds=count)
    singles = rig.host(f"single_samples({count}, {rig.index})")
    times = rig.host(f"sample_times({rig.index})")
    return {
        "pids": [each.popen.pid for each in tenants],
        "most_pids_in_a_sample": max(len(named) for _, named in singles),
        "samples_kept": len(times),
        "period_ms": round((max(times) - min(times)) / (len(times) - 1) / 1000),
        "each_sample": singles,
        "one_answer_for_a_second": rig.host(f"samples({rig.index})"),
    }


def samples_of_a_card_that_is_mostly_idle(rig, count=60):
    """If an idle engine keeps its last owner, every sample names the tenant."""
    _running(rig, 13, seconds=count)
    singles = rig.host(f"single_samples({count}, {rig.index})")
    named = sum(bool(pids) for _, pids in singles) / count
    return {"tenant_percent": 13, "idle_keeps_owner": named > 0.8, "each_sample": singles}


def events_beside_a_busy_neighbour(rig):
    """What events show for 50 ms of a kernel's own time, in milliseconds."""
    tenant = rig.with_context(rig.bare())
    timed = f"[between_events({50 * MILLISECOND}) for _ in range(9)]"
    alone = median(tenant(timed))
    _running(rig, 100, seconds=30)
    return {"alone": alone, "beside": median(tenant(timed))}


def loading_inside_a_launch(rig):
    """Of a library's kernel with 64 MiB of data, as libcudart loads them."""
    process, found = rig.with_context(rig.bare()), {}
    process("globals().update(launch=launcher(library_kernel(table=64 * MIB)))")
    for turn in ("first", "second"):
        before = rig.host_mib(process)
        seconds = process("seconds_of(launch), sync()")[0]
        found[turn] = {"host_ms": seconds * 1000, "growth_mib": rig.host_mib(process) - before}
    return found


def _with_pytorch(rig, environment):
    process = rig.start(environment)
    here = str(Path(__file__).parent)
    process(f"sys.path.append({here!r}) or globals().update(work=__import__('torch_workload'))")
    return process


def loading_inside_pytorchs_launches(rig):
    process = _with_pytorch(rig, rig.bare())
    first, second = process("work.longest_launch_ms(), work.longest_launch_ms()")
    return {"longest_ms_in_the_first_step": first, "longest_ms_in_the_second": second}


def cost_to_a_training_step(rig):
    """The step is small, so launches are most of it. A cap of 99 times them, and seldom waits."""
    environments = {
        "bare": rig.bare(),
        "limited": rig.limited(8192, name="limited"),
        "capped_at_99": rig.limited(8192, 99, name="capped"),
    }
    processes = {name: _with_pytorch(rig, each) for name, each in environments.items()}
    rounds = [{name: each("work.step_ms()") for name, each in processes.items()} for _ in range(5)]
    found = {name: median(each[name] for each in rounds) for name in processes}
    return {name: {"ms": ms, "ratio": ms / found["bare"]} for name, ms in found.items()}


def charge_for_exported_memory(rig):
    """The MiB that NVML lists for the exporter and the importer, beyond their contexts."""
    found = {}
    for way in ("ipc", "virtual"):
        exporter, importer = (rig.with_context(rig.bare()) for _ in range(2))

        def charged(pair=(exporter, importer)):
            return [max(rig.host_mib(each) - rig.context_mib, 0) for each in pair]

        if way == "ipc":
            name = exporter("export_pointer(alloc(512 * MIB))")
            assert importer(f"import_pointer({name!r})") > 0, "the import failed"
            found[way] = {"imported": charged()}
        else:
            path, memory = str(rig.folder / "socket"), exporter("physical(512 * MIB, shareable=1)")
            importer(f"mapped(512 * MIB, import_physical({path!r}))")
            exporter(f"export_physical({memory}, {path!r})")
            assert importer.receive() > 0, "the import failed"
            found[way] = {"imported": charged()}
            exporter(f"call('cuMemRelease', {memory}), sync()")
            found[way]["released_by_the_exporter"] = charged()
        rig.kill(exporter)
        found[way]["exporter_gone"] = charged()
        found[way]["card_used_mib_then"] = rig.host(f"nvml({rig.index})")[0]
        rig.kill(importer)
    return found


@contextmanager
def _own_cgroup(rig):
    cgroup = CGROUPS / f"gpuslice-report-{os.getpid()}"
    assert (CGROUPS / "cgroup.controllers").exists(), "this machine has cgroup v1"
    cgroup.mkdir()
    try:
        yield cgroup
    finally:
        rig.end_tenants()
        cgroup.rmdir()


def cgroup_counter(rig):
    """The MiB that it shows after each step. It needs root and driver 615."""
    with _own_cgroup(rig) as cgroup:
        path, process = repr(str(cgroup)), rig.start(rig.bare())
        (cgroup / "cgroup.procs").write_text(str(process.popen.pid))
        assert process("retain() and alloc(256 * MIB)") > 0

        def set_limit(size):
            return rig.host(f"set_cgroup_limits({path}, 0, {size}, {rig.index})")

        def counted():
            return rig.host(f"cgroup_limits({path}, {rig.index})")[2] >> 20

        assert (error := set_limit("4096 * MIB")) == 0, f"setting a limit gave NVML error {error}"
        found = {"controllers": (cgroup / "cgroup.controllers").read_text().split()}
        found["with_a_context_and_256_from_before_the_limit"] = counted()
        process("alloc(256 * MIB)")
        found["with_256_more"] = counted()
        process("call('cuMemsetD8_v2', managed(512 * MIB), 1, 512 * MIB), sync()")
        found["with_512_of_managed_memory_on_the_card"] = counted()
        found["error_for_a_limit_below_use"] = set_limit("2 * MIB")
        found["error_for_a_reset"] = set_limit(2**64 - 1)
        return found


def checkpoints(rig):
    """The seconds that each call takes, by the GiB that the process holds."""
    caller, found = rig.start(rig.bare()), {}
    assert caller("hasattr(cuda, 'cuCheckpointProcessLock')"), "the driver has no such calls"
    caller("cuda.cuInit(0)")
    for gib in (0, 1, 4):
        process = rig.with_context(rig.bare())
        if gib:
            assert process(f"call('cuMemsetD8_v2', alloc({gib} << 30), 1, {gib} << 30)") == 0
        process("sync()")
        steps = found[f"{gib}_gib"] = {}
        for step in ("Lock", "Checkpoint", "Restore", "Unlock"):
            call = f"call('cuCheckpointProcess{step}', {process.popen.pid}, packed(''))"
            steps[step] = caller(f"seconds_of(lambda: {call})")
        rig.kill(process)
    steps = found["4_gib"]
    return {**found, "each_gib": {e: (steps[e] - found["0_gib"][e]) / 4 for e in steps}}


QUESTIONS = [
    machine,
    samples_of_two_busy_tenants,
    samples_of_a_card_that_is_mostly_idle,
    events_beside_a_busy_neighbour,
    loading_inside_a_launch,
    loading_inside_pytorchs_launches,
    cost_to_a_training_step,
    charge_for_exported_memory,
    cgroup_counter,
    checkpoints,
]


def answer(question, rig, **options):
    try:
        return question(rig, **options)
    except Exception as error:
        return {"unanswered": (str(error).strip() or repr(error)).splitlines()[-1]}
    finally:
        rig.end_tenants()


def write(path, questions=QUESTIONS):
    """After each answer, so that a run that is cut short leaves those so far."""
    path.parent.mkdir(parents=True, exist_ok=True)
    report = {}
    for question in questions:
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(Path(folder), real="GPUSLICE_TEST_CARD" in os.environ)
            found = report[question.__name__] = answer(question, rig)
            rig.close()
        path.write_text(json.dumps(report, indent=1) + "\n")
        print(f"{question.__name__}: {found.get('unanswered', 'answered')}", flush=True)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
