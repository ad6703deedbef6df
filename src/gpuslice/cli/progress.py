"""Progress on standard error: a bar on a terminal, and elsewhere a line for each step."""

import shutil
import sys
from typing import Self

from gpuslice.cli.output import say

_BAR = 24


class Progress:
    def __init__(self, steps: int, noun: str = "run") -> None:
        self._steps, self._noun = steps, noun
        self._step = -1
        self._label = self._shown = ""
        self._on_terminal = sys.stderr.isatty()
        self._announced = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._show("")

    def start_step(self, label: str) -> None:
        self._step, self._label, self._announced = self._step + 1, label, False

    def within_step(self, done: float) -> None:
        if self._on_terminal:
            part = (self._step + done) / self._steps
            self._show(f"[{'#' * int(part * _BAR):<{_BAR}}] {part:4.0%}  {self._label}")
        elif not self._announced:
            self._announced = True
            say(f"{self._noun} {self._step + 1} of {self._steps}: {self._label}")

    def _show(self, line: str) -> None:
        if line != self._shown:
            self._shown, width = line, shutil.get_terminal_size().columns - 1
            print(f"\r{line[:width]}\x1b[K", end="", file=sys.stderr, flush=True)
