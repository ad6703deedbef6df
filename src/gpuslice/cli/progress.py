"""Progress on standard error: a bar on a terminal, and elsewhere a line for each step."""

import sys
from typing import Self

from rich import progress
from rich.console import Console

from gpuslice.cli.output import plain, say


class Progress:
    def __init__(self, steps: int, noun: str = "run") -> None:
        self._steps, self._noun = steps, noun
        self._step = -1
        self._unsaid = ""
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
        )
        self._task = self._bar.add_task("", total=steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def start_step(self, label: str) -> None:
        self._step, self._unsaid = self._step + 1, label
        self._bar.update(self._task, description=plain(label))

    def within_step(self, done: float) -> None:
        if sys.stderr.isatty():
            self._bar.update(self._task, completed=self._step + done)
            self._bar.start()
        elif self._unsaid:
            say(f"{self._noun} {self._step + 1} of {self._steps}: {self._unsaid}")
            self._unsaid = ""
