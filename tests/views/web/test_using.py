"""Finding one's way round the page in a browser: links, history, updates and small screens."""

import io

from PIL import Image, ImageChops
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from testbed.browser import set_screen
from testbed.host import wait_for
from tests.views.web import dumps
from tests.views.web.dumps import card, lease, node, running, usage, waiting

FOCUSED = "return document.activeElement.innerText.replace(/\\s/g, ' ')"
# Each number, with its unit, that lies on two lines or sticks out of the screen or of its cell.
BROKEN_NUMBERS = r"""
    const broken = [];
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const text = texts.currentNode;
        if (text.parentElement.closest(".bar, thead, #teams")) continue;
        const room = text.parentElement.closest("td, dd, body").getBoundingClientRect();
        for (const found of text.data.matchAll(/\d[\d,.]*(%|\s?[MGT]iB?)?|unknown/g)) {
            const range = new Range();
            range.setStart(text, found.index);
            range.setEnd(text, found.index + found[0].length);
            const lines = new Set([...range.getClientRects()].map((each) => each.top));
            const { left, right } = range.getBoundingClientRect();
            const sticksOut = left < room.left - 1 || right > room.right + 1;
            if (lines.size > 1 || sticksOut) broken.push(found[0]);
        }
    }
    return broken;
"""


def test_the_keyboard_leads_from_a_reason_to_its_remedies_and_its_card_and_back(page, example):
    set_screen(page.browser, 1280, 400)
    page.open(example)
    page.find("[data-why='batch/upscaler-0']").send_keys(Keys.ENTER)
    page.wait_to_read(".remedies", "Lower gpuslice.io/memory to 17811Mi (gpu-a, card 2).")
    assert page.each("[data-why]", "it.ariaExpanded") == ["false", "true"]
    assert page.texts("p.places a")[2:] == ["gpu-a, card 2", "gpu-c, card 2"]

    page.browser.switch_to.active_element.send_keys(Keys.SHIFT, Keys.TAB)
    scrolled = page.run("return scrollY")
    page.browser.switch_to.active_element.send_keys(Keys.ENTER)
    page.wait_to_read(".pointed", "Fault: it reported XID 79")
    assert page.run(FOCUSED) == "gpu-c, card 2 NVIDIA A10"
    assert page.text("#cards-count") == "showing 3 of 8 cards"
    assert page.each(".pointed", "it.getBoundingClientRect().bottom <= innerHeight") == [True]
    pointed = page.browser.current_url.removeprefix(example.url)

    page.browser.back()
    wait_for(lambda: len(page.texts("h3")) == 8, "every card", 20)
    assert (page.run(FOCUSED), page.run("return scrollY")) == ("gpu-c, card 2", scrolled)
    page.browser.forward()
    page.wait_to_read(".pointed", "XID 79")

    page.leave()
    page.open(example, pointed)
    page.wait_to_read(".remedies", "17811Mi")
    assert page.run(FOCUSED) == "gpu-c, card 2 NVIDIA A10"


def test_back_and_forward_step_through_whole_searches_filters_and_orders(page, example):
    page.open(example)
    for typed, key in enumerate("a10", 1):
        page.find("#search").send_keys(key)
        page.wait_for_address(f"?q={'a10'[:typed]}")
    page.search("l40s")
    page.wait_for_address("?q=l40s")
    page.wait_to_read(".room", "Room for 17,811 MiB Room for 8,595 MiB Room for 4,499 MiB")
    Select(page.find("#sort")).select_by_value("name")
    page.wait_to_read("h3", "gpu-a 3 cards")
    Select(page.find("#show")).select_by_value("problems")
    page.wait_to_read("#nodes", "No card matches.")

    steps = [
        (page.browser.back, ["l40s", "all", "name"], "gpu-a 3 cards"),
        (page.browser.back, ["l40s", "all", "room"], "gpu-a, card 2 NVIDIA L40S gpu-a, card 1"),
        (page.browser.back, ["a10", "all", "room"], "gpu-c, card 1 NVIDIA A10 gpu-b, card 1"),
        (page.browser.back, ["", "all", "room"], "gpu-a, card 2 NVIDIA L40S gpu-c, card 1"),
        (page.browser.forward, ["a10", "all", "room"], "gpu-c, card 1 NVIDIA A10 gpu-b, card 1"),
    ]
    for step, controls, headings in steps:
        step()
        wait_for(lambda start=headings: page.text("h3").startswith(start), headings, 20)
        assert page.each("input, select", "it.value") == controls


def test_an_update_that_reorders_keeps_focus_selection_and_open_remedies(page, serve, tmp_path):
    def cluster(mib, *more):
        one, two = card(0), card(1)
        pods = running("mover", "a", one, mib), running("steady", "a", two, 5000)
        return node("a", one, two), *pods, *more, waiting("wide", 9500)

    page.open(serve(*cluster(2000)))
    page.find("[data-why]").click()
    page.wait_to_read(".remedies", "to 8000Mi")
    page.run("getSelection().selectAllChildren(document.querySelectorAll('tbody th bdi')[1])")
    urgent = waiting("urgent", 20_000)
    urgent["spec"]["priority"] = 5
    dumps.save(tmp_path / "dump.json", *cluster(7000, urgent))
    page.wait_to_read(".remedies", "to 5000Mi")
    assert page.texts("tbody th") == ["ml/steady", "ml/mover"]
    assert page.each("[data-why]", "it.ariaExpanded") == ["false", "true"]
    assert page.run(FOCUSED) == "What would make ml/wide fit?"
    assert page.run("return `${getSelection()}`") == "ml/steady"

    dumps.save(tmp_path / "dump.json", *cluster(7000, urgent)[:-1])
    wait_for(lambda: len(page.texts("[data-why]")) == 1, "the pod to go", 20)
    assert page.run(FOCUSED) == "Waiting"


def test_a_card_with_all_its_compute_booked_has_room_for_a_pod_that_books_none(page, serve):
    busy = running("busy", "a", card(0), 1000)
    busy["spec"]["containers"][0]["resources"]["limits"]["gpuslice.io/compute"] = 100
    grants = [dumps.grant(card(0), 1000, compute=100)]
    busy["metadata"]["annotations"]["gpuslice.io/assignment"] = dumps.versioned(
        uid="busy", grants=grants
    )
    page.open(serve(node("a", card(0)), busy, lease("a")))
    assert "9,000 MiB on a, card 0, for a pod that books no compute" in page.text(".largest")


def test_closed_nodes_narrow_screens_and_the_banner(page, serve, tmp_path):
    large = [card(index, 143_771) for index in range(3)]
    cordoned = node("closed", card(0)) | {"spec": {"unschedulable": True}}
    down = node("down", card(0))
    down["status"]["conditions"] = [{"type": "Ready", "status": "Unknown"}]
    served = serve(
        *(node("a", *large), cordoned, down, running("last", "closed", card(0), 4000)),
        *(running(f"job-{each['index']}", "a", each, 131_072) for each in large),
        lease(
            "a", *(usage(each, **{f"job-{each['index']}": (120_000, 130_000)}) for each in large)
        ),
        *(lease("closed"), lease("down"), waiting("wide", 140_000)),
    )
    page.open(served, "?why=ml/wide")
    page.wait_to_read(".remedies", "12699Mi")
    closed, not_ready = page.texts(".card")[3:]
    assert ("node cordoned" in closed, "node not ready" in not_ready) == (True, True)
    assert "6,000 MiB out of service" in closed
    assert "free" not in closed + not_ready
    assert page.texts(".bar .closed") == ["out of service"] * 2
    assert "15.6 GiB out of service" in page.text(".booked")

    for width in (768, 560, 360, 320):
        set_screen(page.browser, width, 500)
        assert page.run(BROKEN_NUMBERS) == [], width
        assert page.run("return document.documentElement.scrollWidth") == width

    def banner():
        edges = "Math.ceil(r.left), Math.ceil(r.top), Math.floor(r.right), Math.floor(r.bottom)"
        (box,) = page.each("#staleness", f"((r) => [{edges}])(it.getBoundingClientRect())")
        return Image.open(io.BytesIO(page.browser.get_screenshot_as_png())).convert("RGB").crop(box)

    (tmp_path / "dump.json").unlink()
    page.wait_to_read("#announcer", "Out of date")
    for scheme in ("light", "dark"):
        set_screen(page.browser, 320, 500, scheme)
        page.run("scrollTo(0, 0)")
        alone = banner()
        page.run("scrollTo(0, document.querySelector('.bar').getBoundingClientRect().top)")
        assert ImageChops.difference(alone, banner()).getbbox() is None, scheme
