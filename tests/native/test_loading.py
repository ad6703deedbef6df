"""How the libraries meet other programs: lookup routes, old systems and NVIDIA's headers."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys

import pytest

from gpuslice.limiter.files import library
from gpuslice.simulator.machine import LIBRARIES, driver_library
from tests.conftest import CHECKOUT

INCLUDE = CHECKOUT / "native/include"
ROUTES = ["linked", "handle", "default", "next", "lookup", "lookup-of-lookup"]


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_every_route_to_the_driver_is_limited(bench):
    program = bench.compile(
        "routes.c", "routes", driver_library("libcuda.so.1"), "-ldl", "-pthread"
    )
    limited = output(program, env=bench.limited(1024)).splitlines()
    assert limited == [*(f"{route} 2 0" for route in ROUTES), "used 414"]
    assert output(program, env=bench.bare()).splitlines()[:6] == [f"{r} 0 0" for r in ROUTES]


def test_other_interposers_resolve_as_without_us(bench):
    other = bench.compile("other_preload.c", "other.so", "-shared", "-fPIC", "-ldl")
    environment = {**os.environ, "LD_PRELOAD": f"{library()}:{other}"}
    printed = output(sys.executable, "-c", "import os; print(os.getuid())", env=environment)
    assert int(printed) == os.getuid() + 4000


def test_a_program_without_a_driver_notices_nothing():
    script = "import ctypes; print(hasattr(ctypes.CDLL(None), 'cuInit'))"
    environment = {**os.environ, "LD_PRELOAD": str(library())}
    assert output(sys.executable, "-c", script, env=environment) == "False\n"


@pytest.mark.skipif(not shutil.which("musl-gcc"), reason="musl-gcc is not installed")
def test_a_musl_program_starts_and_its_dlsym_works(tmp_path):
    source = '#include <dlfcn.h>\nint main() { return !dlsym(RTLD_DEFAULT, "puts"); }'
    output("musl-gcc", "-xc", "-", "-o", tmp_path / "musl", input=source)
    assert output(tmp_path / "musl", env={"LD_PRELOAD": str(library())}) == ""


def test_the_limiter_needs_no_symbol_newer_than_glibc_2_17():
    versions = re.findall(r"GLIBC_(\S+?)\)?\s", output("objdump", "-T", library()))
    assert max(tuple(map(int, version.split("."))) for version in versions) <= (2, 17)


def test_the_simulated_libraries_carry_the_real_names():
    for name in LIBRARIES:
        assert re.search(
            rf"SONAME\s+{re.escape(name)}", output("objdump", "-p", driver_library(name))
        )


def nvidia_header(package, name):
    return next(f.locate() for f in importlib.metadata.files(package) if f.name == name)


def facts(types):
    """C expressions for every constant, size and offset that a types header declares."""
    found = re.findall(r"^    ([A-Z_0-9]+) = ", types, re.M) + re.findall(r"#define (\w+) ", types)
    found += [
        f"sizeof({name})" for name in re.findall(r"^typedef (?!struct)[\w ]+ (\w+);", types, re.M)
    ]
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", types, re.S):
        fields = re.findall(r"(\w+)(?:\[\d+\])?[,;]", body)
        found += [f"sizeof({name})", *(f"__builtin_offsetof({name}, {each})" for each in fields)]
    return found


@pytest.mark.parametrize(
    ("api", "package"), [("cuda", "nvidia-cuda-runtime"), ("nvml", "nvidia-nvml-dev")]
)
def test_our_declarations_match_nvidias_headers(api, package, tmp_path):
    theirs, ours = nvidia_header(package, f"{api}.h"), INCLUDE / f"{api}_types.h"
    expressions = facts(ours.read_text())
    assert len(expressions) > 15
    prints = "".join(f'__builtin_printf("{each} %ld\\n", (long){each});' for each in expressions)
    results = []
    for header in (theirs, ours):
        # A prototype of ours that differs from theirs is a compile error.
        source = f'#include "{header}"\n#include "{INCLUDE}/{api}_calls.h"\nint main() {{{prints}}}'
        flags = ["-D__CUDA_API_VERSION_INTERNAL", "-DNVML_NO_UNVERSIONED_FUNC_DEFS"]
        output("cc", "-xc", *flags, "-", "-o", tmp_path / "facts", input=source)
        results.append(output(tmp_path / "facts"))
    assert results[0] == results[1]
    known = set(re.findall(r"\w+", theirs.read_text()))
    declared = re.findall(r"\b(?:cu|nvml)[A-Z]\w+", (INCLUDE / f"{api}_calls.h").read_text())
    # cuda.h makes the per-thread names with a macro.
    assert {call.removesuffix("_ptsz") for call in declared} <= known
