"""Guaranteed shares beside every kind of neighbour. The cases of a test have a card each."""

import fcntl
import os
import random
import signal
import threading
import time
from contextlib import contextmanager

import pytest

from gpuslice.files.descriptors import WORD
from gpuslice.limiter import neighbours
from testbed.host import wait_for
from tests.builders import node
from tests.conftest import CHECKOUT, leased
from tests.native.test_sources import R570

MS = 1_000_000
# What a tenant queues before it has noticed a new owner runs first, so it must not be seconds.
SHALLOW = 20
# The seconds that it takes to launch two seconds of kernels.
QUEUEING = (
    "(lambda launch, began: [launch() for _ in range(200)] and time.time() - began)"
    f"(launcher(function(), {10 * MS}), time.time())"
)


class Card:
    def __init__(self, bench, index):
        self.bench, self.index = bench, index

    def name(self, name):
        return f"{name}{self.index}"

    def book(self, name, share=0, burst=False):
        sizes = [*[0] * self.index, 8000]
        return self.bench.limited(
            *sizes, name=self.name(name), compute=share, burst=burst, listed=True
        )

    def start(self, environment):
        process = self.bench.start(environment)
        process.put_first()
        assert process("retain()") > 0
        return process

    def tenant(self, name, share=0, burst=False):
        return self.start(self.book(name, share, burst))


def cards(bench, count):
    bench.use(node(*[64000] * count))
    return [Card(bench, index) for index in range(count)]


def shares(work, seconds=8, settling=4):
    """`work` has for each tenant its processes, the kernels' milliseconds, and how it waits."""
    start = time.time() + settling
    for processes, length, *waiting in work.values():
        for process in processes:
            process.send(f"share_between({length * MS}, {start}, {start + seconds}, *{waiting})")
    return {name: sum(each.receive() for each in found[0]) for name, found in work.items()}


def test_owners_get_their_shares_whatever_their_neighbours_booked(bench):
    many, bursting, several, full, seldom, all_of_it = cards(bench, 6)
    crowd = many.book("crowd")
    work = {
        "beside many": ([many.tenant("owner", 70)], 10),
        "many": ([many.start(crowd) for _ in range(4)], 20),
        "beside bursting": ([bursting.tenant("owner", 70)], 10),
        "bursting": ([bursting.tenant("small", 10, burst=True)], 20),
        "first": ([several.tenant("first", 60)], 10),
        "second": ([several.tenant("second", 10)], 10),
        "long": ([several.tenant("long")], 50),
        "short": ([several.tenant("short")], 5),
        "whole": ([all_of_it.tenant("owner", 100)], 10),
        "beside whole": ([all_of_it.tenant("other")], 10),
        "larger": ([full.tenant("larger", 70)], 10),
        "smaller": ([full.tenant("smaller", 30)], 10),
        "floor": ([full.tenant("floor")], 10),
        "seldom": ([seldom.tenant("owner", 70)], 1, 1, 0.05),
        "beside seldom": ([seldom.tenant("other")], 10),
    }
    found = shares(work)
    wanted = [70, 30, 70, 29, 60, 10, 15, 15, 98, 2, 69, 29, 2, 2, 98]
    assert found == pytest.approx(dict(zip(work, wanted, strict=True)), abs=3)
    assert min(found["floor"], found["beside whole"]) > 1


@contextmanager
def writing(files):
    """Keeps rewriting each file with what its function gives."""
    done = threading.Event()

    def write():
        while not done.wait(0.01):
            for file, content in files.items():
                data = content()
                os.pwrite(file, data, 0)
                os.ftruncate(file, len(data))

    (thread := threading.Thread(target=write)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        for file in files:
            os.close(file)


def claim(processes, ahead=0):
    def content():
        now = time.time_ns() + ahead
        one = neighbours.CARD_ACTIVITY.pack(now, now, processes, processes)
        return (WORD.pack(1) + one).ljust(neighbours.ACTIVITY_BYTES, b"\0")

    return content


def test_whatever_a_neighbour_writes_it_costs_no_more_than_it_booked(bench):
    chance, size = random.Random(1), neighbours.ACTIVITY_BYTES
    cases = {
        "garbage": (lambda: WORD.pack(1) + chance.randbytes(size), 100),
        "cut short": (lambda: WORD.pack(1) + bytes(chance.choice([0, 9, size])), 100),
        "for ever": (claim(1, ahead=10**15), 100),
        "again and again": (claim(1), 70),
        "with many processes": (claim(2**32 - 1), 70),
    }
    work, files = {}, {}
    for card, (name, (content, _)) in zip(cards(bench, len(cases)), cases.items(), strict=True):
        card.book("liar", 30)
        files[os.open(bench.activity(card.name("liar")), os.O_RDWR)] = content
        work[name] = ([card.tenant("other")], 10)
    for file in files:
        fcntl.flock(file, fcntl.LOCK_EX)
        fcntl.lockf(file, fcntl.LOCK_EX)
    with writing(files):
        found = shares(work, seconds=4, settling=2)
    assert not {name: found[name] for name, (_, least) in cases.items() if found[name] < least - 3}


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 64])
def test_made_up_turns_do_not_let_one_owner_crowd_out_another(bench, processes):
    (card,) = cards(bench, 1)
    card.book("liar", 10)
    work = {str(share): ([card.tenant(f"t{share}", share)], 10) for share in (70, 20)}
    with writing({os.open(bench.activity(card.name("liar")), os.O_RDWR): claim(processes)}):
        found = shares(work, seconds=30)
    assert found["70"] >= 67
    assert found["20"] >= 20


def test_only_a_true_owner_makes_a_tenant_keep_its_queue_short(bench):
    """Not a neighbour with no share, nor entries that are no files or have wrong names."""
    (card,) = cards(bench, 1)
    uuid, pipe = bench.machine.cards[0].uuid, bench.folder / "pipe"
    os.mkfifo(pipe)
    (bench.folder / f"gpuslice-tenant.owner0-0.0.{uuid}.70").hardlink_to(pipe)
    (bench.folder / f"gpuslice-tenant.link.0.{uuid}.70").symlink_to("/dev/zero")
    for name in (f"a.99.{uuid}.70", f"b.0.{uuid}.101", f"c.0.{uuid}", "d...", f"e.0.{uuid}.-1"):
        (bench.folder / f"gpuslice-tenant.{name}").touch()
    card.book("second")
    process = card.tenant("other")
    assert process(QUEUEING) < 1
    card.book("owner", 70)
    assert process("sync()") == 0
    assert process(QUEUEING) > 1.5


def test_owners_that_come_go_or_change_beside_a_running_tenant(bench):
    late, resized, killed, stopped = each_card = cards(bench, 4)
    names = ["late", "resized", "killed", "stopped"]
    work = {name: ([card.tenant("other")], 10) for name, card in zip(names, each_card, strict=True)}
    grower, gone = (
        resized.tenant("grower"),
        [card.tenant("owner", 90) for card in (killed, stopped)],
    )
    for process in (grower, *gone, *(found[0][0] for found in work.values())):
        assert process("launcher(function(), 1)(), sync()") == (0, 0)
    for process, number in zip(gone, (signal.SIGKILL, signal.SIGSTOP), strict=True):
        process.send(f"[launch() for launch in [launcher(function(), {50 * MS})] * 10] and sync()")
        process.send(f"os.kill(os.getpid(), {int(number)})")
    bench.resize(0, 8000, name=resized.name("grower"), compute=80)
    work |= {"newcomer": ([late.tenant("owner", 70)], 10), "grower": ([grower], 10)}
    work |= {name: (*work[name], SHALLOW) for name in ("late", "resized")}
    wanted = dict(zip(work, [30, 20, 100, 100, 70, 80], strict=True))
    assert shares(work, seconds=5) == pytest.approx(wanted, abs=3)


def test_the_activity_file_is_written_as_running_neighbours_read_it(bench):
    """The sample is of one process that has a kernel on its first card."""
    (card,) = cards(bench, 1)
    card.book("other")
    assert card.tenant("owner", 70)(f"launcher(function(), {3600_000 * MS})()") == 0

    def without_times(path):
        data = path.read_bytes()
        return data[:8] + data[24:]

    own, sample = bench.activity("owner0"), CHECKOUT / "tests/samples/v1/limiter-activity"
    wait_for(lambda: without_times(own) == without_times(sample), "the owner to be busy")
    times = neighbours.CARD_ACTIVITY.unpack_from(own.read_bytes(), WORD.size)[:2]
    assert times == pytest.approx([time.time_ns()] * 2, abs=10e9)


def test_an_owner_whose_file_was_leased_as_it_started_is_heard_afterwards(bench):
    (card,) = cards(bench, 1)
    card.book("other")
    environment, own = card.book("owner", 70), bench.activity("owner0")
    with leased(own):
        assert card.start(environment)(f"launcher(function(), {3600_000 * MS})()") == 0
    wait_for(
        lambda: neighbours.CARD_ACTIVITY.unpack_from(own.read_bytes(), WORD.size)[2] == 1,
        "the owner to say that it is busy",
    )


def test_containers_keep_their_shares_without_the_agent_and_cannot_write_each_others_files(on):
    machine = on(R570)
    other = machine.container(2000).start_with_context()
    assert other("launcher(function(), 1)()") == 0
    owner = machine.container(2000, compute=70).start_with_context()
    listing = "[each.path for each in os.scandir('/etc/gpuslice/neighbours')]"
    assert len(other(listing)) == 4
    assert other(f"[each for each in {listing} if os.access(each, os.W_OK)]") == []
    for each in (owner, other):
        each.put_first()
    found = shares({"owner": ([owner], 10), "other": ([other], 10, SHALLOW)}, seconds=5)
    assert found == pytest.approx({"owner": 70, "other": 30}, abs=3)
