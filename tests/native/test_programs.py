"""The tests that are C programs, as built for users and under each sanitizer."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from gpuslice.limiter.files import library
from tests.builders import node
from tests.conftest import CHECKOUT
from tests.native.conftest import ROUTES, output

SANITIZERS = ("address,undefined", "thread")


@dataclass
class Build:
    folder: Path
    flags: list[str]

    def run(self, bench, name, environment, *arguments):
        driver = self.folder / "simdriver"
        libraries = sorted(driver.glob("lib*.so.1"))
        program = bench.compile(f"{name}.c", name, *libraries, "-ldl", "-pthread", *self.flags)
        changes = {
            "LD_PRELOAD": str(self.folder / "libgpuslice.so"),
            "LD_LIBRARY_PATH": str(driver),
            # What the limiter keeps for the life of a process would pass for a leak.
            "ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0",
            "TSAN_OPTIONS": "halt_on_error=1",
        }
        return output(program, *arguments, env=environment | changes)


@pytest.fixture(
    scope="module",
    params=["plain", *(pytest.param(each, marks=pytest.mark.long) for each in SANITIZERS)],
)
def build(request, tmp_path_factory):
    if request.param == "plain":
        return Build(library().parent, [])
    folder = tmp_path_factory.mktemp("sanitized")
    script = CHECKOUT / "native/build.py"
    subprocess.run(
        [sys.executable, script, "--into", folder, "--sanitize", request.param], check=True
    )
    return Build(folder, [f"-fsanitize={request.param}"])


def test_every_route_to_the_driver_is_limited(bench, build):
    limited = build.run(bench, "routes", bench.limited(1024)).splitlines()
    assert limited == [*(f"{route} 2 0" for route in ROUTES), "used 414"]


@pytest.mark.parametrize("race", ["last-block", "new-context", "reports"])
def test_races(bench, build, race):
    """races.c describes them."""
    bench.use(node(16000, 16000), context_mib=600)
    assert build.run(bench, "races", bench.limited(1300, 1300), race) == "0 wrong\n"


def test_hami_core_248_a_thousand_kills_leave_no_stall_leak_or_lost_usage(bench, build):
    bench.limited(1000, name="neighbour", listed=True)
    environment = bench.limited(3000, compute=90, listed=True)
    assert build.run(bench, "storm", environment, "1000") == "1000 kills\n"


def test_allocating_freeing_and_launching_make_no_system_call(bench):
    bench.limited(1000, name="neighbour", listed=True)
    environment = bench.limited(2048, listed=True)
    assert bench.start(environment)("retain()") > 0
    assert Build(library().parent, []).run(bench, "steady", environment) == ""


def test_a_signals_handler_can_exit_in_the_middle_of_a_launch(bench):
    environment = bench.limited(2048, compute=90, listed=True)
    assert Build(library().parent, []).run(bench, "exits", environment) == "30 ended\n"
