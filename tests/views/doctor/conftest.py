import pytest

from tests.views.doctor.hosts import FakeHost


@pytest.fixture
def host(tmp_path):
    made = FakeHost(tmp_path / "host")
    yield made
    for each in made.sockets.values():
        each.close()
