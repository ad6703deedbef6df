"""The page in a browser, as its reader sees it."""

import json
import os

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from testbed.browser import missing
from testbed.host import wait_for


def need_browser():
    if reason := missing():
        if os.environ.get("CI"):
            pytest.fail(f"under CI the browser tests must run, but {reason}")
        pytest.skip(reason)


class Page:
    def __init__(self, browser):
        self.browser = browser
        self.origin = None
        self.server_gone = False

    def open(self, served, query=""):
        self.origin = served.url
        self.browser.get(served.url + query)
        self.wait_to_read("#totals", "Cards")

    def leave(self):
        """Returns the URLs that were asked for and the console's complaints since the last call."""
        self.browser.get("about:blank")
        events = [json.loads(e["message"])["message"] for e in self.browser.get_log("performance")]
        sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        logged = self.browser.get_log("browser")
        return [each["request"]["url"] for each in sent], [each["message"] for each in logged]

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((it) => {expression})"
        return self.run(script, selector)

    def texts(self, selector):
        """Of the elements that are visible."""
        found = self.each(selector, "it.checkVisibility() ? it.innerText : null")
        return [" ".join(text.split()) for text in found if text is not None]

    def text(self, selector):
        return " ".join(self.texts(selector))

    def wait_to_read(self, selector, words, seconds=20):
        wait_for(lambda: words in self.text(selector), f"{words!r} in {selector}", seconds)

    def wait_for_address(self, query):
        wait_for(
            lambda: self.browser.current_url == self.origin + query, f"the address {query}", 20
        )

    def search(self, words):
        self.find("#search").send_keys(Keys.CONTROL, "a", Keys.NULL, words or Keys.DELETE)

    def bars(self):
        """For each card: the classes of each thing drawn, and its ends as shares of the bar."""
        return self.each(
            ".bar",
            """[...it.querySelectorAll("div")].map((part) => {
                const [whole, own] = [it, part].map((each) => each.getBoundingClientRect());
                const share = (x) => (x - whole.left) / whole.width;
                return [[...part.classList], share(own.left), share(own.right)];
            })""",
        )
