"""The history, and marks on the device node."""

import os

import pytest

from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import Grant
from gpuslice.hardware import sysfs
from gpuslice.local.store import history
from gpuslice.local.store.homes import own_home
from gpuslice.local.store.marks import Device, withdraw
from gpuslice.local.store.records import CardUse
from gpuslice.local.store.state import State
from gpuslice.views.report.machine import machine_report
from gpuslice.views.report.period import Period
from gpuslice.views.report.prices import Prices

HALF = CardUse(uuid="u", index=0, model="T4", part=0.5, used_seconds=720, measured_seconds=3600)


def finish(folder, number, started=0.0, ended=7200.0):
    times = {"submitted": started, "started": started, "ended": ended}
    entry = history.Entry(key=str(number), program="p", outcome="exited", cards=(HALF,), **times)
    history.append(folder, entry, f"p {number}")


def test_a_report_counts_the_part_of_a_job_that_is_in_its_period(tmp_path):
    finish(tmp_path, 1)
    found = machine_report(State(tmp_path), Period(3600, 9000, 9000), "model", Prices(["T4=2"]))
    (row,) = found.rows
    figures = row.booked_card_hours, row.used_card_hours, row.unmeasured_card_hours, row.cost
    assert (row.name, figures) == ("T4", (0.5, 0.1, 0.25, 1.0))


def test_the_history_is_bounded_says_so_and_survives_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MOST_FILE_BYTES", 2000)
    for number in range(100):
        finish(tmp_path, number, number, number + 1)
    with (own_home(tmp_path) / "history").open("a") as file:
        file.write('\n{"version":1,"key":"to')
    finish(tmp_path, 100, 100, 101)
    kept = [int(entry.key) for _, entry in history.read(tmp_path).entries]
    assert 8 < len(kept) < 25
    assert kept == list(range(kept[0], 101))
    assert max(path.stat().st_size for path in own_home(tmp_path).iterdir()) < 2300
    report = machine_report(State(tmp_path), Period(0, 200, 200), "user", Prices([]))
    assert "may lack jobs from before" in report.notes[0]


@pytest.mark.parametrize("kind", ["file", "device"])
def test_of_two_that_book_a_card_at_once_the_second_gives_way(tmp_path, monkeypatch, kind):
    if kind == "file":
        (tmp_path / "nvidiactl").touch()
    elif os.geteuid() == 0 and not os.statvfs(tmp_path).f_flag & os.ST_NODEV:
        os.mknod(tmp_path / "nvidiactl", 0o20600, os.makedev(1, 3))  # a null device of our own
    else:
        pytest.skip("making a device node needs root")
    monkeypatch.setenv(sysfs.DEV_VARIABLE, str(tmp_path))
    cards = [Card(index=at, uuid=f"u{at}", model="B300", total_mib=288000) for at in range(2)]
    share, whole = (
        (Grant(container="job", uuid="u0", index=0, memory_mib=287999, compute=100),),
        (Grant(container="job", uuid="u1", index=1, memory_mib=None, whole=True),),
    )
    device = Device()
    _, (first,) = device.mark(share, cards, set())
    assert device.mark(share, cards, set()) is None
    _, (second,) = device.mark(whole, cards, set())
    assert tuple(mark.grant(cards[mark.card]) for mark in sorted(device.marks())) == share + whole
    withdraw(first)
    os.close(second)
    assert device.marks() == set()
    os.close(first)
