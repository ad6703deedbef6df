"""Inside a grant, CUDA and NVML agree that the cards are 0 to N-1."""

import pytest
from msgspec.structs import replace

from tests.builders import node
from tests.native.support.process import OUT_OF_MEMORY

OWN_VALUE = "getenv(b'CUDA_VISIBLE_DEVICES')"


def digits(uuid):
    return uuid.removeprefix("GPU-").replace("-", "")


@pytest.mark.parametrize(
    ("value", "seen", "complaint"),
    [
        (None, [1, 2], None),
        ("0", [1], None),
        ("1", [2], None),
        ("1, 0", [2, 1], None),
        ("0,1,", [1, 2], None),
        ("{2},{1:.12}", [2, 1], None),
        ("", [], None),
        ("-1", [], None),
        ("2", [], "names 2,"),
        ("0,7,1", [1], "names 7,"),
        ("{0}", [], "names GPU-"),
        ("all", [], "names all,"),
    ],
)
def test_hami_1218_the_variable_names_granted_cards_and_no_others(bench, value, seen, complaint):
    bench.use(node(16000, 16000, 16000))
    uuids = [card.uuid for card in bench.machine.cards]
    process = bench.start(bench.limited(0, 1000, 2000))
    if value is not None:
        value = value.format(*uuids)
        process(f"os.environ.update(CUDA_VISIBLE_DEVICES={value!r})")
    assert process("cuda_uuids()") == [digits(uuids[card]) for card in seen]
    assert process("uuid(0), uuid(1)") == (uuids[1], uuids[2])
    assert process(OWN_VALUE) == (None if value is None else value.encode())
    told = process.kill()
    assert complaint in told and "from 0 to 1" in told if complaint else told == ""


def test_cuda_and_nvml_agree_where_a_later_card_is_the_faster(bench):
    slow, fast = node(16000, 16000).cards
    cards = (replace(slow, capability=(7, 5)), replace(fast, capability=(9, 0)))
    bench.use(replace(node(), cards=cards))
    assert bench.start(bench.bare())("cuda_uuids()") == [digits(fast.uuid), digits(slow.uuid)]
    process = bench.start(bench.limited(1000, 2000))
    assert process("cuda_uuids()") == [digits(slow.uuid), digits(fast.uuid)]
    assert process("retain(1) and info()") == process("nvml(1)[:2]") == (414, 2000)


def test_threads_that_start_cuda_together_all_get_the_granted_card(bench):
    process = bench.start(bench.limited(0, 1000) | {"CUDA_VISIBLE_DEVICES": "0"})
    pool = "__import__('concurrent.futures').futures.ThreadPoolExecutor(8)"
    found = process(f"list({pool}.map(lambda _: cuda_uuids(), range(8)))")
    assert found == [[digits(bench.machine.cards[1].uuid)]] * 8
    assert process(OWN_VALUE) == b"0"


def test_a_jetsons_uuid_has_no_prefix(bench):
    (card,) = node(16000).cards
    bench.use(replace(node(), cards=(replace(card, uuid=card.uuid.removeprefix("GPU-")),)))
    process = bench.start(bench.limited(1024))
    assert process("cuda.cuInit(0), retain() > 0, alloc(900 * MIB)") == (0, True, OUT_OF_MEMORY)
    assert process("info(), nvml()[:2]") == ((414, 1024), (414, 1024))


def test_starting_cuda_leaves_alone_the_environment_that_other_threads_may_be_reading(bench):
    process = bench.start(bench.limited(1024))
    process("os.environ.update(A='1', B='2')")  # so that the list is one that setenv would free
    process(
        "globals().update(old=ctypes.POINTER(ctypes.c_void_p).in_dll(ctypes.CDLL(None), 'environ')"
        "[:len(os.environ) + 1], at=ctypes.c_void_p.in_dll(ctypes.CDLL(None), 'environ').value)"
    )
    assert process("retain() > 0, getenv(b'CUDA_VISIBLE_DEVICES')") == (True, None)
    assert process("(ctypes.c_void_p * len(old)).from_address(at)[:] == old")
    assert process("ctypes.c_void_p.in_dll(ctypes.CDLL(None), 'environ').value != at")
