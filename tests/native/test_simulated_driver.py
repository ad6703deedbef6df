"""The oracle must be right by itself, so these run without the limiter."""

import pytest

from tests.builders import node

OUT_OF_MEMORY = -2


def test_processes_share_a_card_and_the_dead_give_theirs_back(bench):
    first, second = bench.start(bench.bare()), bench.start(bench.bare())
    assert first("retain() > 0 and alloc(10000 * MIB) > 0")
    assert second("retain() > 0 and alloc(5000 * MIB)") == OUT_OF_MEMORY
    assert second("nvml()") == (10828, 16000, {first.popen.pid: 10414, second.popen.pid: 414})
    assert second("info()") == (10828, 15600)
    assert second("nvml(1)") == (0, 16000, {})
    first.kill()
    assert second("alloc(5000 * MIB)") > 0
    assert second("nvml()") == (5414, 16000, {second.popen.pid: 5414})


def test_memory_goes_in_pages_and_managed_memory_is_missing_from_the_process_list(bench):
    process = bench.start(bench.bare())
    process("retain(), [alloc(1000) for _ in range(100)], alloc(2 * MIB + 1), managed(100 * MIB)")
    assert process("nvml()") == (414 + 2 + 4 + 100, 16000, {process.popen.pid: 414 + 2 + 4})


def test_visible_devices_take_indexes_and_uuid_prefixes(bench):
    bench.use(node(1000, 2000, 3000))
    names = f"{bench.machine.cards[2].uuid[:12]},0,7,1"
    process = bench.start({**bench.bare(), "CUDA_VISIBLE_DEVICES": names})
    sizes = process("cuda.cuInit(0) or [out('cuDeviceTotalMem_v2', n) for n in range(3)]")
    assert sizes == [3000 << 20, 1000 << 20, -101]


def test_data_can_be_copied_within_an_allocation(bench):
    process = bench.start(bench.bare())
    pointer = process("retain() and alloc(8)")
    assert process(f"cuda.cuMemcpyHtoD_v2(handle({pointer}), b'12345678', handle(8))") == 0
    assert process(f"out('cuMemcpyDtoH_v2', handle({pointer + 7}), handle(1))") == ord("8")
    assert process(f"out('cuMemcpyDtoH_v2', handle({pointer + 7}), handle(2))") == -1


def test_a_sample_has_the_whole_cards_share_and_one_pid(bench):
    pair, host = [bench.start(bench.bare()) for _ in range(2)], bench.start(bench.bare())
    for process in pair:
        assert process("retain() and launcher(function(), 60 * 10**9)()") == 0
    found = host("time.sleep(0.4) or single_samples(18)")
    assert {(percent, *named.values()) for percent, named in found} == {(100, 100)}
    assert {pid for _, named in found for pid in named} == {each.popen.pid for each in pair}


@pytest.mark.parametrize("keeps", [False, True])
def test_an_idle_instant_names_nobody_or_the_last_owner(bench, keeps):
    bench.use(node(16000), idle_keeps_owner=keeps)
    process, host = bench.start(bench.bare()), bench.start(bench.bare())
    assert process("retain()") > 0
    process.send("longest_wait(1_100_000, 10, time.time() + 60)")
    found = host("time.sleep(0.4) or single_samples(12)")
    assert all(0 < percent < 50 for percent, _ in found)
    assert all(named for _, named in found) == keeps


def test_cuda_12_refuses_a_green_contexts_stream_to_the_first_form(bench):
    process = bench.start(bench.bare())
    stream = process("retain() and green_stream()")
    assert process(f"call('cuStreamGetCtx', {stream}, packed(''))") == -801
    assert process(f"call('cuStreamGetCtx_v2', {stream}, packed(''), packed(''))") == 0
