"""The page in headless Chromium. The `page` fixture also checks its requests and its console."""

import pytest
from selenium.common.exceptions import JavascriptException
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from benchmarks.support import fleet
from testbed.browser import set_screen
from testbed.host import wait_for
from tests.dialects.others import quota
from tests.views.web import dumps
from tests.views.web.dumps import card, lease, node, running, usage, waiting

BY_NODE = "?sort=name"
KINDS = ("unmanaged", "tenant", "used", "peak", "free", "excess", "unknown")


def assert_drawn(bar, scale_mib, *expected):
    """Each of `expected` is a kind of part, and the MiB at which it starts and ends."""
    kinds = [next(name for name in classes if name in KINDS) for classes, _, _ in bar]
    assert kinds == [kind for kind, _, _ in expected]
    ends = [end / scale_mib for _, *both in expected for end in both]
    assert [end for _, *both in bar for end in both] == pytest.approx(ends, abs=0.001)


def test_the_example_shows_its_totals_tenants_and_waiting_pods(page, example):
    page.open(example, BY_NODE)
    assert page.texts("#totals > div") == [
        "Cards 8 on 3 nodes",
        "Booked 262.0 GiB of 343.6 GiB bookable 22.0 GiB out of service",
        "Used 198.9 GiB by all processes",
        "Largest share that fits 17,811 MiB on gpu-a, card 2 "
        "MIG 1g.10gb: 9,728 MiB on gpu-b, card 1",
        "Waiting 3 for up to 42 min",
        "Cards with problems 1 1 unhealthy",
    ]
    tenants = page.texts("tbody")
    assert len(tenants) == 12
    assert tenants[:2] == [
        "research/notebook 12,288 1,410 2,150 2% 35% "
        "Suggestion 2,816 MiB would do, by its peak over 5 h. "
        "gpuslice resize notebook -n research --memory 2816Mi",
        "serving/chat-0 20,480 17,920 19,210 41% of 50% 50%",
    ]
    assert "serving/reranker 3g.40gb 40,192 27,300 31,050 unknown of 42% unknown" in tenants
    assert "fixed MIG" in page.texts(".title")[4]
    assert page.texts(".pods") == [
        "#1 research/pretrain priority 0, for 42 min",
        "#2 batch/upscaler-0 priority 0, for 6 min #3 batch/upscaler-1 priority 0, for 6 min",
    ]
    assert "The most any card has free is 17811 MiB" in page.texts(".reason")[1]
    assert page.text("#staleness") == page.text("#notes") == ""


def test_a_screen_reader_gets_every_figure_under_its_heading(page, example):
    page.open(example, "?q=thumbnails")
    tree = page.browser.execute_cdp_cmd("Accessibility.getFullAXTree", {})["nodes"]
    heard = [(e["role"]["value"], e["name"]["value"]) for e in tree if not e["ignored"]]
    assert {
        ("table", "Tenants of card 1 of gpu-c"),
        ("columnheader", "Peak MiB"),
        ("rowheader", "batch/thumbnails"),
        ("cell", "7,140"),
        ("searchbox", "Search by node, label, pod, namespace, model or UUID"),
    } <= set(heard)


def test_bars_are_to_scale_and_troubles_are_named_in_words(page, serve):
    page.open(serve(*dumps.troubled_cluster()), BY_NODE)
    bars = page.bars()
    assert_drawn(
        bars[0],
        10000,
        ("unmanaged", 0, 2000),
        *[("tenant", 2000, 6000), ("used", 2000, 3000), ("peak", 2000, 5000)],
        ("free", 6000, 10000),
    )
    assert_drawn(
        bars[1],
        12500,
        *[("tenant", 0, 7500), ("used", 0, 100), ("peak", 0, 200)],
        ("tenant", 7500, 12500),
        ("excess", 10000, 12500),
    )
    over = [("tenant", 0, 2000), ("used", 0, 2000), ("peak", 0, 2000)]
    assert_drawn(bars[2], 10000, *over, ("free", 2000, 10000))
    assert_drawn(bars[7], 1, ("unknown", 0, 1))
    assert_drawn(bars[8], 10000, ("tenant", 0, 6000), ("free", 6000, 10000))

    assert page.each(".title", "it.querySelector('.tag')?.innerText") == [
        *(None, "oversold", "over limit", "lingering", "trespassing"),
        *("unhealthy", "cordoned", None, "agent silent"),
    ]
    cards = page.texts(".card")
    assert "4,000 of 8,000 MiB booked 1,000 MiB used 4,000 MiB free 2,000 MiB unman" in cards[0]
    assert "oversold by 2,500 MiB" in cards[1]
    assert "Over limit by 600 MiB" in cards[2]
    assert "Its pod is gone" in cards[3]
    assert "It was not given this card" in cards[4]
    assert "it reported XID 48" in cards[5]
    assert "size unknown" in cards[7]
    assert "free" not in cards[7]
    assert "usage unknown" in cards[8]
    assert "ml/unheard 6,000 unknown unknown unknown unknown" in cards[8]
    assert page.texts("#totals > div")[1:3] == [
        "Booked 26.9 GiB of ≥ 76.2 GiB bookable 19.5 GiB out of service size of 1 card unknown",
        "Used ≥ 5.2 GiB by all processes usage of 1 card unknown",
    ]
    assert "The agent on node b is not answering" in page.text("#notes")


def test_a_total_of_which_nothing_is_known_is_not_zero(page, serve):
    page.open(serve(node("a", card(0, total=None))))
    assert page.texts("#totals > div")[1:3] == [
        "Booked 0 MiB bookable unknown size of 1 card unknown",
        "Used unknown by all processes usage of 1 card unknown",
    ]


def test_a_pod_whose_card_is_not_known_makes_the_booked_total_a_floor(page, serve):
    unassigned = waiting("stray", 3000, nodeName="a") | {"status": {"phase": "Running"}}
    page.open(serve(node("a", card(0)), running("job", "a", card(0), 2048), unassigned))
    booked = page.texts("#totals > div")[1]
    assert booked == "Booked ≥ 2.0 GiB of 9.8 GiB bookable part is unknown; see the note"
    assert "ml/stray" in page.text("#notes")


def test_html_in_annotations_and_names_is_shown_as_text(page, serve):
    def html(place):
        return f"<img class=planted src=/{place} onerror=ran=1><script>ran=1</script>"

    hostile = card(0, model=html("model"), fault=html("fault"), uuid=html("uuid"))
    labelled = node(html("place"), card(1))
    labelled["metadata"]["labels"] = {"key": html("label")}
    served = serve(
        node(html("node"), hostile),
        labelled,
        waiting(html("waiter"), 20_000),
        running(html("pod"), html("node"), hostile, 5000),
        lease(html("place")),
        waiting("asker", 1000, annotations={"gpuslice.io/numa": html("numa")}),
        quota({"limits.gpuslice.io/memory": "1Gi"}, namespace=html("team")),
    )
    page.open(served)
    places = {"numa": ".reason", "model": ".model", "fault": ".fault", "uuid": ".uuid"}
    places |= {"pod": "tbody th", "node": "h3", "team": "#teams"}
    for place, selector in places.items():
        assert html(place) in page.text(selector)
    assert html("node") in page.text("#notes")
    assert html("place") in page.text(".places a")
    page.find("[data-why]").click()
    page.wait_to_read(".remedy", html("place"))
    page.search("key=")
    page.wait_to_read(".labels", html("label"))
    page.search(html("pod"))
    page.wait_to_read("mark", html("pod"))
    assert page.each(".planted, body img, body script", "it.outerHTML") == []
    assert page.run("return typeof ran") == "undefined"


def test_teams_are_shown_paged_and_searched_where_there_are_any(page, serve, example):
    page.open(example)
    assert page.texts("#teams-section, #by-team") == []
    page.leave()
    terms = {"guaranteed.gpuslice.io/memory": "2Gi", "limits.gpuslice.io/memory": "8Gi"}
    others = [quota({"gpuslice.io/weight": "3"}, namespace=f"team-{n}") for n in range(10)]
    pods = running("p", "a", card(0), 5120), waiting("q", 6144)
    page.open(serve(node("a", card(0)), *pods, quota(terms, namespace="ml"), *others))
    assert page.texts("#teams tr")[:2] == [
        "Team Guarantee Memory limit Booked Borrowed Waiting Weight",
        "ml 2.0 GiB 8.0 GiB 5.0 GiB 3.0 GiB 1 pod, 6.0 GiB 1",
    ]
    page.find("[data-turns=teams] [data-step='1']").click()
    page.wait_to_read("#teams tbody", "team-9 none none none none none 3")
    page.search("ML/")
    page.wait_to_read("#teams-count", "showing 1 of 11")


def test_the_browser_itself_refuses_to_parse_a_string_as_html(page, example):
    page.open(example)
    with pytest.raises(JavascriptException, match="TrustedHTML"):
        page.run("document.body.innerHTML = '<b>text</b>'")
    assert "TrustedHTML" in page.browser.get_log("browser")[0]["message"]


def test_a_search_narrows_cards_and_waiting_pods_and_survives_a_reload(page, example):
    page.open(example, BY_NODE)
    page.search("Research/ l40s")
    page.wait_to_read("#cards-count", "showing 1 of 8 cards")
    assert page.texts("mark") == ["research/notebook"]
    assert page.texts("h3") == ["gpu-a 1 of 3 cards"]
    assert page.text("#waiting-count") == "showing 0 of 3"

    page.search("research")
    page.wait_to_read("#cards-count", "showing 2 of 8 cards")
    Select(page.find("#show")).select_by_value("suggestions")
    page.wait_to_read("#cards-count", "showing 1 of 8 cards")
    assert page.browser.current_url == example.url + "?q=research&show=suggestions&sort=name"
    page.browser.refresh()
    page.wait_to_read("#cards-count", "showing 1 of 8 cards")
    assert page.find("#search").get_property("value") == "research"
    assert page.texts(".pods") == ["#1 research/pretrain priority 0, for 42 min"]

    page.open(example, "?q=nothing+such&show=nonsense&page=-3&waiting=99999999999999999999999")
    assert page.text("#nodes") == "No card matches."


@pytest.mark.parametrize(("width", "scheme"), [(320, "dark"), (720, "light")])
def test_it_fits_a_narrow_screen_in_either_scheme(page, example, width, scheme):
    set_screen(page.browser, width, 700, scheme)
    page.open(example)
    assert page.run("return document.documentElement.scrollWidth") == width
    assert not any(page.each("td, tbody th", "it.scrollWidth > it.clientWidth"))
    red = page.run("return getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (scheme == "dark")


def test_it_refreshes_in_place_and_says_when_it_cannot(page, serve, tmp_path):
    def cluster(used):
        cards = [card(index) for index in range(16)]
        busy = lease("a", usage(cards[0], job=(used, 4000)))
        return node("a", *cards), running("job", "a", cards[0], 5000), busy

    served, path = serve(*cluster(1000)), tmp_path / "dump.json"
    page.open(served, BY_NODE)
    page.search("t4")
    page.wait_to_read("#cards-count", "showing 16 of 16")
    page.run("scrollTo(0, 400); window.first = document.querySelector('.card')")
    dumps.save(path, *cluster(2500))
    page.wait_to_read("tbody", "ml/job 5,000 2,500")
    drawn = [("tenant", 0, 5000), ("used", 0, 2500), ("peak", 0, 4000), ("free", 5000, 10000)]
    assert_drawn(page.bars()[0], 10000, *drawn)
    kept = "[scrollY, document.activeElement.id, document.activeElement.value, first.isConnected]"
    assert page.run(f"return {kept}") == [400, "search", "t4", True]

    path.unlink()
    page.wait_to_read("#staleness", f"Out of date: {path}")
    assert "ml/job 5,000 2,500" in page.text("tbody")
    dumps.save(path, *cluster(3000))
    wait_for(lambda: not page.text("#staleness"), "the warning to go", 20)
    assert "ml/job 5,000 3,000" in page.text("tbody")

    page.server_gone = True
    assert (served.stop(), served.process.returncode) == ("", 0)
    page.wait_to_read("#staleness", "Out of date: gpuslice dashboard has not answered since")
    assert "ml/job 5,000 3,000" in page.text("tbody")
    assert page.run("return document.querySelector('#staleness').getBoundingClientRect().top") == 0


def test_five_thousand_nodes_are_paged_and_searched_on_the_server(page, serve):
    page.open(serve(*dumps.large_cluster(5000, tenants_per_node=4)), BY_NODE)
    totals = page.texts("#totals > div")
    assert totals[0] == "Cards 40,000 on 5,000 nodes"
    assert totals[1].startswith("Booked 78.1 TiB of ")  # 20,000 tenants of 4 GiB
    assert totals[2] == "Used 57.2 TiB by all processes"
    assert len(page.texts(".card")) == 20 * 8
    assert "and 37 more" in page.texts(".pods")[0]
    assert page.texts("nav span") == ["Page 1 of 2", "Page 1 of 250", "Page 1 of 250"]

    page.find("#last-pager [data-step='1']").send_keys(Keys.ENTER)
    page.wait_to_read("#last-pager", "Page 2 of 250")
    assert page.texts("h3 bdi") == [fleet.node_name(number) for number in range(20, 40)]
    assert page.browser.current_url.endswith("?sort=name&page=2")
    page.find("[data-turns=waiting] [data-step='1']").click()
    page.wait_to_read("[data-turns=waiting]", "Page 2 of 2")
    assert len(page.texts(".reason")) == 2

    page.search(fleet.cards(4999)[3]["uuid"])
    page.wait_to_read("#cards-count", "showing 1 of 40,000 cards")
    assert page.texts("tbody th") == ["team-49/app-04999-3"]
    page.search("giant-299")
    page.wait_to_read("[data-why]", "ml/giant-299")
    sizes = page.run("return performance.getEntriesByType('resource').map((e) => e.transferSize)")
    assert 0 < max(sizes) < 200_000


def test_an_idle_tenant_is_tagged_and_its_card_can_be_picked_out(page, serve):
    first, second = card(0), card(1)
    used = [usage(first, nb=(500, 500)), usage(second, busy=(500, 500))]
    used[0]["tenants"][0] |= {"idle_seconds": 11000, "idle": True}
    used[1]["tenants"][0] |= {"idle_seconds": 3}
    pods = running("nb", "a", first, 1000), running("busy", "a", second, 1000)
    page.open(serve(node("a", first, second), *pods, lease("a", *used)))
    assert page.texts(".remark") == ["Idle for 3 h."]
    Select(page.find("#show")).select_by_value("idle")
    page.wait_to_read("#cards-count", "showing 1 of 2 cards")
    assert page.texts("tbody th") == ["ml/nb"]
