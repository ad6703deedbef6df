"""A report of one machine, from its history and its running jobs."""

import time
from collections.abc import Callable, Iterator

from gpuslice.core.model.errors import InputError
from gpuslice.local.store import history
from gpuslice.local.store.records import CardUse, id_of, user_name
from gpuslice.local.store.state import State, entry_of
from gpuslice.views.report.build import Item, Report, report_of
from gpuslice.views.report.period import Period, as_text
from gpuslice.views.report.prices import Prices

_GROUPS: dict[str, Callable[[str, history.Entry, CardUse], str]] = {
    "user": lambda user, _, __: user,
    "job": lambda user, job, _: f"{user}/{id_of(job.key)} {job.name or job.program}",
    "name": lambda _, job, __: job.name or "",
    "model": lambda _, __, card: card.model,
}


def machine_report(state: State, period: Period, by: str, prices: Prices) -> Report:
    if by not in _GROUPS:
        raise InputError(f"--by is {by[:80]!r}; on one machine, write user, job, name or model")
    runs, notes = [run for run in state.runs() if run.record.grants], []
    past = history.read(state.folder)  # second, so that a job that ends meanwhile is not missed
    entries = {}
    for run in runs:
        if job := run.record.job:
            cards = state.card_uses(run, state.progress(run.key))
            entries[run.uid, run.key] = entry_of(run.key, job, time.time(), "exited", cards)
    entries |= {(uid, entry.key): entry for uid, entry in past.entries}
    if any(run.record.job is None for run in runs):
        notes.append("Jobs that an earlier release of gpuslice started are not counted.")
    if past.whole_since > period.start:
        notes.append(f"The history may lack jobs from before {as_text(int(past.whole_since))}.")
    items = [i for (uid, _), entry in entries.items() for i in _items(uid, entry, period, by)]
    return report_of(items, period, by, prices, notes)


def _items(uid: int, entry: history.Entry, period: Period, by: str) -> Iterator[Item]:
    """A job's use is stored as a sum, so a part of its life gets that part of the sum."""
    if entry.started is None:
        return
    within = min(entry.ended, period.end) - max(entry.started, period.start)
    if within <= 0:
        return
    life = entry.ended - entry.started
    for card in entry.cards:
        unmeasured = card.part * max(0.0, life - card.measured_seconds)
        seconds = card.part * life, card.used_seconds, unmeasured
        name = _GROUPS[by](user_name(uid), entry, card)
        yield Item(name, card.model, *(each * within / life / 3600 for each in seconds))
