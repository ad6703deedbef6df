"""The limit follows a process's children, whatever it does to their environment."""

import os
import sys

import pytest

from gpuslice.limiter.files import library
from gpuslice.simulator.machine import driver_library
from tests.native.conftest import ROUTES, output

WAYS = (
    *("execve", "execve_null", "execv", "execvp", "execvpe", "execl", "execlp", "execle"),
    *("fexecve", "execveat", "vfork", "posix_spawn", "posix_spawnp", "system", "popen"),
)


def seen_by_child(environment, *changes):
    printed = output("env", *changes, "env", "-0", env=environment)
    return [tuple(entry.split("=", 1)) for entry in printed.split("\0")[:-1]]


def test_every_way_to_start_a_program_keeps_the_limit(bench):
    starts = bench.compile("starts.c", "starts")
    routes = bench.compile("routes.c", "routes", driver_library("libcuda.so.1"), "-ldl", "-pthread")
    found = {way: output(starts, way, routes, "-", env=bench.limited(1024)) for way in WAYS}
    limited = "".join(f"{route} 2 0\n" for route in ROUTES) + "used 414\n"
    assert found == dict.fromkeys(WAYS, limited)


def test_the_limiter_goes_before_a_preloaded_driver_and_is_not_added_twice(bench):
    driver = driver_library("libcuda.so.1")
    seen = seen_by_child(bench.limited(1024), f"LD_PRELOAD={driver}", "env", "env")
    assert [value for name, value in seen if name == "LD_PRELOAD"] == [f"{library()}:{driver}"]


def test_a_child_cannot_be_given_another_limits_file(bench):
    environment, larger = bench.limited(1024), bench.limited(9000, name="larger")
    seen = seen_by_child(environment, f"GPUSLICE_LIMITS={larger['GPUSLICE_LIMITS']}")
    assert [v for name, v in seen if name == "GPUSLICE_LIMITS"] == [environment["GPUSLICE_LIMITS"]]


def test_nothing_else_of_the_environment_is_changed(bench):
    environment = bench.limited(1024)
    assert seen_by_child(environment) == list(environment.items())
    added = {name for name, _ in seen_by_child(environment, "-i", "OWN=1")}
    assert {n for n in added if not n.startswith("GPUSLICE_")} == {
        *("OWN", "LD_PRELOAD", "LD_LIBRARY_PATH")
    }


def test_in_a_container_children_are_left_alone():
    assert seen_by_child({"PATH": os.defpath, "LD_PRELOAD": str(library())}, "-i") == []


def test_a_process_that_clears_its_own_environment_keeps_its_limit(bench):
    process = bench.start(bench.limited(1024))
    forget = "[os.environ.pop(name) for name in ('GPUSLICE_LIMITS', 'LD_PRELOAD')]"
    assert process(f"{forget} and retain() and info()") == (414, 1024)


@pytest.mark.parametrize(
    "start", ["subprocess.run(['/missing'], env={})", "os.execv('/missing', ['x'])"]
)
def test_a_start_that_fails_keeps_its_error(bench, start):
    script = f"import os, subprocess\ntry: {start}\nexcept OSError as error: print(error.errno)"
    assert output(sys.executable, "-c", script, env=bench.limited(1)) == "2\n"


def test_a_program_built_with_address_sanitizer_starts(bench):
    program = bench.folder / "checked"
    output("cc", "-fsanitize=address", "-xc", "-", "-o", program, input="int main() {}")
    assert output("env", "-i", program, env=bench.limited(1024)) == ""
