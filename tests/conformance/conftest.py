"""These tests run on the simulated driver, and under `make test-gpu` on a real card too.

So they assume no sizes, and on a real card they import nothing of gpuslice: its Python
dependencies may be missing from a machine without a network.
"""

import os

import pytest

from tests.conformance.rig import Rig


@pytest.fixture
def rig(tmp_path):
    made = Rig(tmp_path, real="GPUSLICE_TEST_CARD" in os.environ)
    yield made
    made.close()
