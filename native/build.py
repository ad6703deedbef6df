"""Compiles the limiter and the simulated driver. Also the wheel's build hook calls this."""

import argparse
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

NATIVE = Path(__file__).resolve().parent
IN_PACKAGE = NATIVE.parent / "src/gpuslice/_native"

LIBRARIES = {
    "libgpuslice.so": ["limiter/*/*.c"],
    "simdriver/libcuda.so.1": ["simdriver/machine/*.c", "simdriver/cuda/*.c"],
    "simdriver/libnvidia-ml.so.1": ["simdriver/machine/*.c", "simdriver/nvml/*.c"],
}
FLAGS = [
    *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-Wall", "-Wextra"),
    *("-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,nodelete,-z,defs,-z,noexecstack"),
    # Our own calls and function pointers must mean our own functions, whatever is preloaded.
    "-Wl,-Bsymbolic",
    f"-ffile-prefix-map={NATIVE}=.",
    "-U_FORTIFY_SOURCE",  # its checked calls are missing from older C libraries
    "-fno-strict-aliasing",  # the limiter's tables hold structs of several types
    "-fno-tree-vectorize",  # wide loads of a struct that was just filled in stall the processor
    *("-Iinclude", "-Ilimiter", "-Isimdriver"),
]
# A new glibc has these built in, but an old one in a container needs them named.
SYSTEM_LIBRARIES = ["-Wl,--no-as-needed", "-l:libdl.so.2", "-l:libpthread.so.0"]
# Inlining across files halves what the limiter adds to an allocation. It must be one partition,
# or old_glibc.h's assembly is lost, and only GCC can be told so.
WHOLE_PROGRAM = ["-flto", "-flto-partition=one"]


def _accepts(compiler: list[str], flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        trial = [*compiler, *flags, "-Werror", "-shared", "-xc", "-", "-o", f"{folder}/trial.so"]
        done = subprocess.run(trial, input=b"int x;", capture_output=True, check=False)
    return done.returncode == 0


def build(folder: Path, extra_flags: Sequence[str] = ()) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    for name, patterns in LIBRARIES.items():
        library = folder.resolve() / name
        library.parent.mkdir(parents=True, exist_ok=True)
        sources = [str(p.relative_to(NATIVE)) for g in patterns for p in sorted(NATIVE.glob(g))]
        # Renamed into place, because running programs have the old file mapped.
        unfinished = library.with_name(f".new-{library.name}")
        command = [*compiler, *FLAGS, *extra_flags, f"-Wl,-soname,{library.name}"]
        command += ["-o", str(unfinished), *sources, *SYSTEM_LIBRARIES]
        try:
            if name == "libgpuslice.so" and _accepts(compiler, WHOLE_PROGRAM):
                command += WHOLE_PROGRAM
            subprocess.run(command, cwd=NATIVE, check=True)
        except FileNotFoundError:
            raise SystemExit(f"building gpuslice needs a C compiler: no {compiler[0]}") from None
        except subprocess.CalledProcessError:
            raise SystemExit(f"compiling {name} failed") from None
        unfinished.replace(library)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--werror", action="store_true", help="fail on any compiler warning")
    parser.add_argument("--into", type=Path, default=IN_PACKAGE, help="a folder for the libraries")
    parser.add_argument("--sanitize", metavar="KINDS", help="as the compiler's -fsanitize takes")
    options = parser.parse_args()
    flags = ["-Werror"] if options.werror else []
    if options.sanitize:
        flags += [f"-fsanitize={options.sanitize}", "-fno-sanitize-recover=all", "-O1"]
    build(options.into, flags)
