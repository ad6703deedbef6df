"""Headless Chromium, and a `gpuslice dashboard` to point it at."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from selenium.webdriver.chrome.options import Options
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.chrome.webdriver import WebDriver

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--disable-lcd-text",
    "--hide-scrollbars",
    "--lang=en-US",
)


def _chromium() -> str | None:
    return shutil.which("chromium") or shutil.which("chromium-browser")


def missing() -> str | None:
    """Why no browser can be started, if none can."""
    if _chromium() and shutil.which("chromedriver"):
        return None
    return "chromium and chromedriver must be on PATH (Debian: chromium, chromium-driver)"


def start_browser() -> WebDriver:
    options = Options()
    options.binary_location = _chromium() or ""
    for flag in _FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it does not start as root otherwise
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given the driver's path, selenium downloads nothing.
    return WebDriver(options=options, service=Service(shutil.which("chromedriver")))


def set_screen(browser: WebDriver, width: int, height: int, scheme: str = "light") -> None:
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    wish = {"name": "prefers-color-scheme", "value": scheme}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [wish]})


@dataclass
class Dashboard:
    url: str
    process: subprocess.Popen[str]

    def stop(self) -> str:
        """Returns what it wrote to stderr."""
        self.process.terminate()
        return self.process.communicate(timeout=30)[1]


@contextmanager
def dashboard(*arguments: object, address: str = "127.0.0.1:0") -> Iterator[Dashboard]:
    command = [sys.executable, "-m", "gpuslice", "dashboard", "--address", address]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, *map(str, arguments)], stdout=pipe, stderr=pipe, text=True
    ) as process:
        try:
            assert process.stdout is not None
            if not (url := process.stdout.readline().strip()):
                raise RuntimeError(f"the dashboard did not start: {process.communicate()[1]}")
            yield Dashboard(url, process)
        finally:
            process.kill()
