"""The web page in a browser, on the real cluster, as a user who may only look.

This package runs last, since the cluster's other clients take a while to find the API server again.
"""

from concurrent.futures import ThreadPoolExecutor

from testbed.browser import dashboard, set_screen, start_browser
from testbed.host import wait_for
from tests.builders import manifest
from tests.end_to_end.api import CARD_TABLE, NODES, viewer_kubeconfig
from tests.views.web.page import Page, need_browser


def test_the_page_answers_and_outlasts_the_api_server(kube, monkeypatch):
    need_browser()
    monkeypatch.setenv("KUBECONFIG", str(viewer_kubeconfig(kube.cluster, "reader")))
    kube.create(manifest("late", 900_000))

    def read():
        with dashboard() as served, start_browser() as browser:
            set_screen(browser, 1280, 800)
            page = Page(browser)
            page.open(served)
            story(kube, page)
            assert page.leave()[1] == []
            assert "Traceback" not in served.stop()

    # What a thread starts is in its network, where both the API server and the page can be reached.
    with ThreadPoolExecutor(1, initializer=kube.cluster.enter_network) as inside:
        inside.submit(read).result()


def story(kube, page):
    def largest_on(*nodes):
        return max(mib for node, mib in CARD_TABLE.values() if node in nodes)

    def wait_for_remedy(mib):
        page.wait_to_read(".largest .figure", f"{mib:,} MiB", 90)
        page.wait_to_read(".remedies", f"Lower gpuslice.io/memory to {mib}Mi", 90)

    def change(node, labels, cordoned):
        body = {"metadata": {"labels": labels}, "spec": {"unschedulable": cordoned}}
        kube.patch(f"{NODES}/{node}", body).raise_for_status()

    page.wait_to_read("[data-why]", "default/late")
    page.find("[data-why]").click()
    wait_for_remedy(largest_on("n1", "n2"))

    kube.cluster.daemon("kube-apiserver").stop()
    try:
        page.wait_to_read("#staleness", "Out of date: nothing new for", 90)
        assert len(page.texts(".card")) == len(CARD_TABLE)
        wait_for_remedy(largest_on("n1", "n2"))
    finally:
        kube.cluster.start_api_server()
        kube.cluster.wait_for_api_server()

    other, roomiest = sorted(("n1", "n2"), key=largest_on)
    change(roomiest, {"rack": "r7"}, cordoned=True)
    try:
        page.wait_to_read(".title", "node cordoned", 90)
        wait_for(lambda: not page.text("#staleness"), "the banner to go")
        wait_for_remedy(largest_on(other))
        assert page.run("return document.activeElement.dataset.why") == "default/late"
        page.search("rack=r7")
        wait_for(
            lambda: set(page.texts("h3 bdi:first-child")) == {roomiest}, "the labelled node alone"
        )
    finally:
        change(roomiest, {"rack": None}, cordoned=None)
