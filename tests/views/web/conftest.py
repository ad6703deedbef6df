from contextlib import ExitStack

import pytest

from testbed import browser as browsers
from tests.views.web.dumps import EXAMPLE, save
from tests.views.web.page import Page, need_browser


@pytest.fixture(scope="package")
def browser():
    need_browser()
    with browsers.start_browser() as started:
        yield started


@pytest.fixture(scope="package")
def example():
    with browsers.dashboard("--cluster", EXAMPLE) as served:
        yield served


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(servers, tmp_path):
    """Starts a dashboard on a dump of these objects, which is tmp_path/dump.json."""
    path = tmp_path / "dump.json"
    return lambda *objects: servers.enter_context(
        browsers.dashboard("--cluster", save(path, *objects))
    )


@pytest.fixture
def page(browser, servers):
    """Whatever a test does, the page may ask only its own origin and log no error.

    It takes `servers` so that they outlive it.
    """
    browsers.set_screen(browser, 1400, 800)
    opened = Page(browser)
    opened.leave()
    yield opened
    requests, errors = opened.leave()
    assert any("/view" in url for url in requests)
    assert [url for url in requests if not url.startswith(opened.origin)] == []
    assert [e for e in errors if not (opened.server_gone and "net::ERR_CONNECTION" in e)] == []
