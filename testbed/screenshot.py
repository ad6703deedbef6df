"""Makes docs/dashboard.png from the example cluster. Run it with `make screenshot`."""

import io
import sys
from pathlib import Path

from PIL import Image
from selenium.webdriver.common.by import By

from testbed.browser import dashboard, missing, set_screen, start_browser
from testbed.host import wait_for

_CHECKOUT = Path(__file__).resolve().parent.parent
_WIDTH = 1320
_CARDS = 5
_OPENED = "batch/upscaler-0"


def main() -> None:
    if reason := missing():
        sys.exit(reason)
    example = _CHECKOUT / "examples/shared-cluster.yaml"
    with dashboard("--cluster", example) as served, start_browser() as browser:
        browser.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "UTC"})
        set_screen(browser, _WIDTH, 800)
        browser.get(f"{served.url}?why={_OPENED}")
        wait_for(lambda: browser.find_elements(By.CLASS_NAME, "remedy"), "the remedies", 10)
        last = browser.find_elements(By.CLASS_NAME, "card")[_CARDS - 1].rect
        set_screen(browser, _WIDTH, int(last["y"] + last["height"]))
        shot = Image.open(io.BytesIO(browser.get_screenshot_as_png()))
    # A palette keeps the file small.
    small = shot.convert("RGB").quantize(
        method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE
    )
    small.save(_CHECKOUT / "docs/dashboard.png", optimize=True)


if __name__ == "__main__":
    main()
