"""Several processes under one limit."""

import pytest

from tests.native.support.process import OUT_OF_MEMORY


def test_a_killed_sibling_is_no_longer_counted(rig):
    """HAMi-core reports two contexts here."""
    environment = rig.limited(2048)
    first, second = rig.with_context(environment), rig.with_context(environment)
    assert second("info()")[0] == 2 * rig.context_mib
    rig.kill(first)
    assert second("info()")[0] == rig.context_mib


def test_a_survivor_stays_limited_when_two_workers_exit_and_one_starts(rig):
    """HAMi-core lets it take 3 GiB."""
    environment = rig.limited(2048)
    *leavers, survivor = (rig.with_context(environment) for _ in range(3))
    for leaver in leavers:
        leaver.popen.communicate()
    newcomer = rig.with_context(environment)
    assert survivor("alloc(3072 * MIB)") == OUT_OF_MEMORY
    assert OUT_OF_MEMORY in survivor("[alloc(256 * MIB) for _ in range(12)]")
    assert 2048 - 256 < rig.host_mib(survivor, newcomer) == newcomer("info()")[0] <= 2048


@pytest.mark.parametrize("fork", ["os.fork", "bare_clone"])
def test_hami_core_292_a_child_does_not_disturb_its_parents_account(rig, fork):
    if rig.real and fork == "bare_clone":
        pytest.skip("the real driver cannot tell that it is in such a child")
    process = rig.with_context(rig.limited(rig.context_mib + 300))
    pointer = process("managed(200 * MIB)")
    assert process(f"in_forked_child(lambda: free({pointer}) * 0, {fork})") == "0"
    assert process("alloc(200 * MIB), info()[0]") == (OUT_OF_MEMORY, rig.host_mib(process) + 200)


def test_a_child_forked_before_cuda_starts_shares_the_limit(rig):
    process = rig.start(rig.limited(rig.context_mib + 300))
    calls = "retain() > 0, alloc(400 * MIB), alloc(200 * MIB) > 0"
    assert process(f"nvml() and in_forked_child(lambda: ({calls}))") == "(True, -2, True)"


def test_exec_gives_back_what_the_process_held_and_keeps_the_limit(rig):
    process = rig.with_context(rig.limited(rig.context_mib + 300))
    assert process("managed(200 * MIB)") > 0
    process("start_again()")
    assert process("retain() > 0, alloc(400 * MIB), alloc(200 * MIB) > 0") == (True, -2, True)
    assert process("info()")[0] == rig.host_mib(process)


def test_an_abbreviated_uuid_in_cuda_visible_devices(rig):
    process = rig.with_context({**rig.limited(1024), "CUDA_VISIBLE_DEVICES": rig.uuid[:14]})
    assert process("alloc(100 * MIB) and nvml()[:2]") == (rig.host_mib(process), 1024)


def test_cu_get_proc_address_hands_out_the_limiters_functions(rig):
    """The limiter knows the driver's answers by their addresses, so these must be its exports."""
    process = rig.with_context(rig.limited(1024))
    for name, flags, ours in [
        ("cuMemAlloc", 0, "cuMemAlloc_v2"),
        ("cuMemAllocAsync", 0, "cuMemAllocAsync"),
        ("cuMemAllocAsync", 2, "cuMemAllocAsync_ptsz"),
        ("cuLaunchKernel", 2, "cuLaunchKernel_ptsz"),
        ("cuGraphLaunch", 0, "cuGraphLaunch"),
        ("cuMemCreate", 0, "cuMemCreate"),
        ("cuGetProcAddress", 0, "cuGetProcAddress_v2"),
    ]:
        assert process(f"looked_up({name!r}, 12000, {flags}) == exported_by_limiter({ours!r})"), (
            ours
        )
