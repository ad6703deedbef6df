"""The live terminal view: drawing, keys, and the refreshing behind them."""

import asyncio
import curses
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from gpuslice.cli.render.top_report import Line, Page, Tone, page
from gpuslice.core.model.errors import InputError
from gpuslice.views.overview.report import Overview

_KEY_POLL_SECONDS = 0.05
_KEYS = "q quit   arrows, PgUp, PgDn, Home, End scroll"


def can_draw() -> bool:
    try:
        curses.setupterm()
    except curses.error:
        return False
    return curses.tigetstr("cup") is not None


async def show(first: Overview, again: Callable[[], Awaitable[Overview]], seconds: float) -> None:
    """Draws the overview and keeps it fresh, until q is pressed or a signal comes."""
    logging.disable()  # a warning would be written across the picture
    screen = _Screen(curses.initscr(), first)
    try:
        screen.prepare()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, screen.quit)
        async with asyncio.TaskGroup() as tasks:
            refreshing = tasks.create_task(_keep_fresh(screen, first, again, seconds))
            while screen.step():  # noqa: ASYNC110 - curses tells of a resize only when asked
                await asyncio.sleep(_KEY_POLL_SECONDS)
            refreshing.cancel()
    finally:
        with suppress(curses.error):  # the terminal has gone
            curses.endwin()


async def _keep_fresh(
    screen: "_Screen", last: Overview, again: Callable[[], Awaitable[Overview]], seconds: float
) -> None:
    clock = asyncio.get_running_loop().time
    took = 0.0
    while True:
        await asyncio.sleep(max(seconds, took))  # a large cluster must not take a whole core
        began = clock()
        try:
            shown = last = await again()
        except (InputError, OSError) as error:
            shown = replace(last, out_of_date=f"{error}.")
        screen.overview = shown
        took = clock() - began


class _Screen:
    def __init__(self, window: curses.window, overview: Overview) -> None:
        self.overview = overview
        self._window = window
        self._styles = {Tone.HEADING: curses.A_BOLD, Tone.ALARM: curses.A_BOLD}
        self._laid_out: tuple[Overview, int, Page] | None = None
        self._top = 0
        self._open = True

    def prepare(self) -> None:
        curses.noecho()
        curses.cbreak()
        self._window.keypad(True)
        self._window.nodelay(True)
        with suppress(curses.error):
            curses.curs_set(0)
        with suppress(curses.error):  # it has no colours
            curses.start_color()
            curses.use_default_colors()
            colours = {Tone.ADVICE: curses.COLOR_CYAN, Tone.ALARM: curses.COLOR_RED}
            for pair, (tone, colour) in enumerate(colours.items(), 1):
                curses.init_pair(pair, colour, -1)
                self._styles[tone] = self._styles.get(tone, 0) | curses.color_pair(pair)

    def quit(self) -> None:
        self._open = False

    def step(self) -> bool:
        """Takes the keys that were pressed, and draws. False once it is to close."""
        keys = list(iter(self._window.getch, -1))
        height, width = self._window.getmaxyx()
        if (
            self._laid_out is None
            or self._laid_out[0] is not self.overview
            or self._laid_out[1] != width
        ):
            self._laid_out = self.overview, width, page(self.overview, width)
        elif not keys:
            return self._open
        head, body = self._laid_out[2]
        if len(head) > height // 2:
            head, body = [], head + body
        rows = max(1, height - len(head) - 1)
        for key in keys:
            self._press(key, rows, len(body))
        self._top = max(0, min(self._top, len(body) - rows))
        shown = body[self._top : self._top + rows]
        position = f"   {self._top + 1}-{self._top + len(shown)} of {len(body)}"
        self._draw([*head, *shown], _KEYS + position if len(body) > rows else "q quit")
        return self._open

    def _press(self, key: int, rows: int, length: int) -> None:
        moves = {
            (curses.KEY_UP, ord("k")): -1,
            (curses.KEY_DOWN, ord("j")): 1,
            (curses.KEY_PPAGE, ord("b")): -rows,
            (curses.KEY_NPAGE, ord(" ")): rows,
            (curses.KEY_HOME, ord("g")): -length,
            (curses.KEY_END, ord("G")): length,
        }
        moved = self._top + sum(move for keys, move in moves.items() if key in keys)
        self._top = max(0, min(moved, length - rows))
        if key in (ord("q"), ord("Q")):
            self.quit()

    def _draw(self, lines: list[Line], footer: str) -> None:
        height, width = self._window.getmaxyx()
        self._window.erase()
        for row, line in enumerate(lines[: height - 1]):
            self._write(row, line.text, width, self._styles.get(line.tone, 0))
        self._write(height - 1, footer, width - 1, curses.A_REVERSE)
        self._window.refresh()

    def _write(self, row: int, text: str, width: int, style: int) -> None:
        encoded = text.encode(self._window.encoding, "backslashreplace")
        with suppress(curses.error):  # the window has just shrunk
            self._window.addnstr(row, 0, encoded.decode(self._window.encoding), width, style)
