"""How the libraries meet other programs: lookup routes, old systems and NVIDIA's headers."""

import itertools
import os
import re
import shutil
import sys

import pytest

from gpuslice.limiter.files import library
from gpuslice.simulator.machine import LIBRARIES, driver_library
from testbed.host import run
from tests.conftest import CHECKOUT
from tests.native.conftest import ROUTES, nvidia_header, output

INCLUDE = CHECKOUT / "native/include"


def needs(*programs):
    """CI has them all, so there a missing one fails."""
    missing = [name for name in programs if not shutil.which(name) and "CI" not in os.environ]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def installed(package):
    prefix = CHECKOUT / "build" / package.replace("=", "-")
    if not (prefix / "done").exists():
        run("micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", package)
        (prefix / "done").touch()
    return prefix


@needs("micromamba")
def test_nvidias_own_libcuda_hands_out_our_hooks_for_every_name_version_and_flag(bench):
    """It answers these without a card. Versions before 3.2 mean the 32-bit forms."""
    (driver,) = installed("cuda-compat=13.2").glob("**/libcuda.so.1")
    process = bench.start(bench.limited(1024) | {"LD_LIBRARY_PATH": str(driver.parent)})
    hooks = re.findall(r" T (cu\w+)", output("nm", "-D", "--defined-only", library()))
    ours = set(process(f"[exported_by_limiter(name) for name in {hooks}]"))
    asked = itertools.product(
        sorted({re.sub(r"(_v\d)?(_ptsz)?$", "", name) for name in hooks}),
        [3020, 4000, 7000, 10000, 11000, 11040, 12000, 12050, 12080, 13000, 13020],
        [0, 1, 2],
    )
    found = process(f"{{each: looked_up(*each) for each in {list(asked)}}}")
    assert sum(address in ours for address in found.values()) > 1000
    assert [each for each, address in found.items() if address and address not in ours] == []


def test_without_the_limiter_every_route_gets_what_it_asks(bench):
    program = bench.compile(
        "routes.c", "routes", driver_library("libcuda.so.1"), "-ldl", "-pthread"
    )
    assert output(program, env=bench.bare()).splitlines()[:6] == [f"{r} 0 0" for r in ROUTES]


def test_hami_core_174_279_and_315_other_interposers_resolve_as_without_us(bench):
    other = bench.compile("other_preload.c", "other.so", "-shared", "-fPIC", "-ldl")
    environment = {**os.environ, "LD_PRELOAD": f"{library()}:{other}"}
    printed = output(
        sys.executable, "-c", "import os; print(*{os.getuid() for _ in range(9)})", env=environment
    )
    assert int(printed) == os.getuid() + 4000


def test_nvml_gets_its_own_answers_when_it_calls_its_own_exports(bench):
    """NVIDIA's does, through the dynamic loader. The simulated one is linked not to."""
    source = """
        int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 8, 0; }
        int count_inside(void) { unsigned count = 0; nvmlDeviceGetCount_v2(&count); return count; }
    """
    path = bench.folder / "libnvidia-ml.so.1"
    output(
        "cc", "-xc", "-", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, input=source
    )
    script = f"import ctypes; print(ctypes.CDLL('{path}').count_inside())"
    assert output(sys.executable, "-c", script, env=bench.limited(1024)) == "8\n"


@pytest.mark.parametrize("search", ["the loader's", "the stub's own"])
@pytest.mark.parametrize("mode", ["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_a_library_that_exports_cudas_names_as_lazy_stubs_gets_a_limited_card(bench, mode, search):
    environment, flags = bench.limited(1024), ["-shared", "-fPIC", "-ldl"]
    if search == "the stub's own":
        flags.append(f"-Wl,-rpath,{driver_library(LIBRARIES[0]).parent}")
        del environment["LD_LIBRARY_PATH"]
    stubs = bench.compile("lazy_stub.c", "stubs.so", *flags)
    start = f"ctypes.CDLL('{stubs}', ctypes.{mode}).start_and_allocate"
    script = f"import ctypes; print(*({start}(ctypes.c_size_t(n << 20)) for n in (100, 2000)))"
    assert output(sys.executable, "-c", script, env=environment) == "0 2\n"


def test_without_a_driver_a_lazy_stub_gives_its_own_answer(bench):
    stubs = bench.compile("lazy_stub.c", "stubs.so", "-shared", "-fPIC", "-ldl")
    script = f"import ctypes; print(ctypes.CDLL('{stubs}').start_and_allocate(1))"
    assert output(sys.executable, "-c", script, env={"LD_PRELOAD": str(library())}) == "303\n"


def test_a_program_without_a_driver_notices_nothing():
    script = "import ctypes; print(hasattr(ctypes.CDLL(None), 'cuInit'))"
    environment = {**os.environ, "LD_PRELOAD": str(library())}
    assert output(sys.executable, "-c", script, env=environment) == "False\n"


@needs("musl-gcc")
def test_a_musl_program_starts_and_its_dlsym_works(tmp_path):
    source = '#include <dlfcn.h>\nint main() { return !dlsym(RTLD_DEFAULT, "puts"); }'
    output("musl-gcc", "-xc", "-", "-o", tmp_path / "musl", input=source)
    assert output(tmp_path / "musl", env={"LD_PRELOAD": str(library())}) == ""


def newest_glibc_needed(path):
    versions = re.findall(r"GLIBC_([\w.]+)", output("readelf", "--version-info", path))
    return max(tuple(map(int, version.split("."))) for version in versions)


def test_the_limiter_needs_no_symbol_newer_than_glibc_2_17():
    assert newest_glibc_needed(library()) <= (2, 17)


@needs("micromamba")
def test_hami_716_the_limit_holds_on_the_real_glibc_2_17(bench):
    processor = "64" if os.uname().machine == "x86_64" else "aarch64"
    prefix = installed(f"sysroot_linux-{processor}=2.17")
    (root,) = prefix.glob("*/sysroot")
    old = [f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/lib64", "-ldl", "-pthread"]
    driver = driver_library("libcuda.so.1")
    program = bench.compile("routes.c", "routes", driver, *old, "-Wl,--allow-shlib-undefined")
    loader = [root / "lib64/ld-2.17.so", "--library-path", f"{root}/lib64:{driver.parent}"]
    limited = output(*loader, program, env=bench.limited(1024)).splitlines()
    assert limited == [*(f"{route} 2 0" for route in ROUTES), "used 414"]


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_the_arm64_build_holds_the_limit_in_an_emulator(bench):
    folder, compiler = bench.folder / "arm64", "aarch64-linux-gnu-gcc"
    build = (sys.executable, CHECKOUT / "native/build.py", "--werror", "--into", folder)
    output(*build, env={**os.environ, "CC": compiler})
    assert newest_glibc_needed(folder / "libgpuslice.so") == (2, 17)
    driver = folder / "simdriver/libcuda.so.1"
    program = bench.compile("routes.c", "routes", driver, "-ldl", "-pthread", compiler=compiler)
    environment = bench.limited(1024)
    del environment["LD_PRELOAD"]
    inside = f"LD_PRELOAD={folder}/libgpuslice.so,LD_LIBRARY_PATH={driver.parent}"
    emulator = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", inside)
    limited = output(*emulator, program, env=environment).splitlines()
    assert limited == [*(f"{route} 2 0" for route in ROUTES), "used 414"]


def test_the_simulated_libraries_carry_the_real_names():
    for name in LIBRARIES:
        assert re.search(
            rf"SONAME\s+{re.escape(name)}", output("objdump", "-p", driver_library(name))
        )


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
