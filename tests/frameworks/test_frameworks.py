"""The frameworks' own wheels on simulated cards, with and without the limiter.

libcudart checks the driver by a private interface, which the simulated one lacks on purpose.
"""

import json
import os
from pathlib import Path

import pytest

from tests.conftest import gpuslice

pytestmark = pytest.mark.skipif(
    "GPUSLICE_TEST_FRAMEWORKS" not in os.environ, reason="needs their wheels: make test-frameworks"
)

SMALL = {"model": "Tesla T4", "memory": "15360Mi"}
GRANTED = {"model": "NVIDIA A100-SXM4-40GB", "memory": "40960Mi"}
LIBCUDARTS_CHECK = "API call is not supported in the installed CUDA driver"
# What each must get at least, so that two equal failures do not pass.
LEAST = {
    "numba": {"cards": 1, "model": GRANTED["model"], "allocate": 100 << 20},
    "tensorflow": {"cuInit": 0, "cards": 1, "model": GRANTED["model"]},
    "pytorch": {"cards": 1},
    "jax": {},
    "cupy": {},
    "onnxruntime": {},
}


def start(folder, name, mib, limited):
    """Without the limiter the machine has only the card that the limiter is to grant."""
    machine = folder / "machine.json"
    cards = [SMALL, GRANTED] if limited else [GRANTED]
    machine.write_text(json.dumps({"nodes": [{"name": "box", "cards": cards}]}))
    how = ["run", "--simulate", machine, "--memory=20Gi"] if limited else ["simulate", machine]
    python = Path(os.environ["GPUSLICE_TEST_FRAMEWORKS"], name, "bin/python")
    done = gpuslice(*how, "--", python, Path(__file__).with_name("starts.py"), name, mib)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    return found["steps"], found["error"] and found["error"] + done.stderr


@pytest.mark.parametrize("name", LEAST)
def test_it_gets_as_far_with_the_limiter_as_without(tmp_path, name):
    (bare, bare_error), (steps, error) = (start(tmp_path, name, 100, way) for way in (False, True))
    print(name, steps)
    assert steps == bare
    assert steps.items() >= {"import": True, **LEAST[name]}.items()
    if "allocate" not in steps:
        assert LIBCUDARTS_CHECK in bare_error
        assert LIBCUDARTS_CHECK in error
        return
    assert start(tmp_path, name, 21 << 10, limited=False)[0]["allocate"] == 21 << 30
    steps, error = start(tmp_path, name, 21 << 10, limited=True)
    assert "allocate" not in steps
    assert "out of memory" in error.lower().replace("_", " ")
