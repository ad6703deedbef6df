"""What counts as idle time, from the driver's samples and the limiter's count."""

import time
from types import SimpleNamespace

import pynvml
import pytest

from gpuslice.core.model.idleness import Engines, IdleClock
from gpuslice.hardware.driver import activity
from gpuslice.limiter.usage import Source, Told
from gpuslice.limiter.work import signs_of_work

OURS, NEIGHBOUR = 1, 2
COUNTED = Told(source=Source.PROCESS_LIST, peak_bytes=100, work=7)
NOT_SUPPORTED, NOT_FOUND = pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NOT_FOUND


def sample(pid, **busy):
    quiet = dict.fromkeys(["smUtil", "memUtil", "encUtil", "decUtil"], 0)
    return SimpleNamespace(pid=pid, timeStamp=time.time_ns() // 1000, **quiet | busy)


def card_with(monkeypatch, gpu=0, named=NOT_FOUND, decoder=(0, 1), encoder=NOT_SUPPORTED):
    """A number in the place of an answer is NVML's error."""

    def answering(value):
        def answer(*_):
            if isinstance(value, int):
                raise pynvml.NVMLError(value)
            return value

        return answer

    for call, value in {
        "HandleByUUID": None,
        "UtilizationRates": SimpleNamespace(gpu=gpu),
        "ProcessUtilization": named if isinstance(named, int) else [sample(**e) for e in named],
        "Samples": NOT_FOUND,
        "DecoderUtilization": decoder,
        "EncoderUtilization": encoder,
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{call}", answering(value))
    monkeypatch.setattr(activity, "process_bytes", lambda _: {OURS: 100, NEIGHBOUR: 100})
    monkeypatch.setattr(activity, "_LONGEST_STRETCH_MICROSECONDS", 10**9)
    monkeypatch.setattr(activity, "_LATELY_MICROSECONDS", 10**9)
    card = activity.CardActivity("GPU-0")
    card.refresh()
    return card


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, Engines.QUIET),
        ({"gpu": 100, "named": [{"pid": NEIGHBOUR, "smUtil": 100}]}, Engines.QUIET),
        ({"named": [{"pid": OURS}]}, Engines.QUIET),
        ({"named": NOT_SUPPORTED}, Engines.QUIET),
        ({"gpu": 100, "named": [{"pid": OURS, "smUtil": 100}]}, Engines.WORKING),
        ({"named": [{"pid": OURS, "decUtil": 1}]}, Engines.WORKING),
        ({"named": [{"pid": OURS, "encUtil": 1}]}, Engines.WORKING),
        ({"gpu": 3}, Engines.UNNAMED),
        ({"gpu": 3, "named": NOT_SUPPORTED}, None),
        ({"decoder": (40, 1), "named": [{"pid": NEIGHBOUR, "decUtil": 40}]}, None),
        ({"decoder": NOT_SUPPORTED, "encoder": (1, 1)}, None),
        ({"decoder": pynvml.NVML_ERROR_UNKNOWN}, None),
    ],
)
def test_what_the_samples_say_of_a_tenant(monkeypatch, facts, expected):
    card = card_with(monkeypatch, **facts)
    assert card.engines_for({OURS}) is expected
    assert card.engines_for(set()) is Engines.QUIET


@pytest.mark.parametrize(
    ("told", "pids", "is_known"),
    [
        (COUNTED, {OURS}, True),
        (Told(), set(), True),  # it has never opened a card
        (Told(), {OURS}, False),  # its file was emptied
        (Told(source=Source.AGENT), set(), False),  # an older limiter, between two short jobs
        (Told(refusals=None), set(), False),  # a newer one
    ],
)
def test_nothing_is_known_of_a_tenant_whose_launches_are_not_counted(
    monkeypatch, told, pids, is_known
):
    assert (signs_of_work(told, card_with(monkeypatch), pids, 100) is not None) == is_known


def test_each_sign_of_life_starts_the_time_again(monkeypatch):
    card = card_with(monkeypatch, gpu=100, named=[{"pid": NEIGHBOUR, "smUtil": 100}])
    resting = {"told": COUNTED, "pids": {OURS}, "used_bytes": 100, "life": "first"}
    launched = Told(source=Source.PROCESS_LIST, peak_bytes=100, work=8)
    for change in ({"told": launched}, {"pids": {3}}, {"used_bytes": 99}, {"life": "second"}):
        clock, after = IdleClock(), resting | change
        looks = [resting, resting, resting, after, after]
        seen = [clock.see(signs_of_work(card=card, **e), 2 * at) for at, e in enumerate(looks)]
        assert seen == [0, 2, 4, 0, 2]


def test_only_time_that_was_watched_and_known_counts():
    clock, quiet, unnamed = IdleClock(), (Engines.QUIET, 1), (Engines.UNNAMED, 1)
    looks = [
        (100, quiet, 0),
        (110, quiet, 10),
        (112, unnamed, 10),
        (114, quiet, 12),
        (116, None, None),
        (118, quiet, 0),
        (120, quiet, 2),
        (136, quiet, 0),
        (138, quiet, 2),
        (140, (Engines.WORKING, 1), 0),
    ]
    assert [(at, signs, clock.see(signs, at)) for at, signs, _ in looks] == looks
