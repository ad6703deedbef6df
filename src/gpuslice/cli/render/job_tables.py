"""`gpuslice jobs` as tables."""

from collections.abc import Callable

from gpuslice.cli.output import plain, table
from gpuslice.local.durations import in_words
from gpuslice.local.jobs import Jobs, JobView

_MOST_PIDS = 4
_MOST_COMMAND = 80

_Columns = dict[str, Callable[[JobView], str | int | None]]


def _time(job: JobView) -> str:
    limit = job.time_limit_seconds
    return in_words(job.seconds) + (f"/{in_words(limit)}" if limit else "")


def _pids(job: JobView) -> str | None:
    more = f" +{len(job.pids) - _MOST_PIDS}" if len(job.pids) > _MOST_PIDS else ""
    return ",".join(map(str, job.pids[:_MOST_PIDS])) + more or None


def _command(job: JobView) -> str:
    text = job.command or job.program
    return text if len(text) <= _MOST_COMMAND else text[: _MOST_COMMAND - 1] + "…"


def _end(job: JobView) -> str | None:
    status = None if job.exit_status is None else str(job.exit_status)
    return status if job.outcome == "exited" else " ".join(filter(None, [status, job.outcome]))


_WHO: _Columns = {"ID": lambda j: j.id, "NAME": lambda j: j.name, "USER": lambda j: j.user}
_CARDS: _Columns = {"CARDS": lambda j: ",".join(map(str, j.cards)) or None}
_TABLES: dict[str, _Columns] = {
    "running": {
        **_CARDS,
        "BOOKED_MIB": lambda j: j.memory_mib,
        "PEAK_MIB": lambda j: j.peak_mib,
        "TIME": _time,
        "PIDS": _pids,
        "COMMAND": _command,
    },
    "waiting": {
        "PLACE": lambda j: j.position,
        "WAITED": lambda j: in_words(j.seconds),
        "COMMAND": _command,
        "REASON": lambda j: j.reason,
    },
    "finished": {
        **_CARDS,
        "EXIT": _end,
        "PEAK_MIB": lambda j: j.peak_mib,
        "TIME": _time,
        "CARD_TIME": lambda j: in_words(j.card_seconds or 0),
        "ENDED": lambda j: j.ended,
        "COMMAND": _command,
    },
}


def job_tables(found: Jobs, most_finished: int | None) -> str:
    parts = []
    for status, own in _TABLES.items():
        jobs = [job for job in found.jobs if job.status == status]
        shown, columns = jobs[: most_finished if status == "finished" else None], _WHO | own
        if shown:
            title = status.capitalize()
            if len(shown) < len(jobs):
                title += f" (the last {len(shown)} of {len(jobs)}; --all shows the rest)"
            rows = [[cell(job) for cell in columns.values()] for job in shown]
            resizes = [plain(f"Job {j.id} {j.resize.sentence}") for j in shown if j.resize]
            parts.append("\n".join([f"{title}:", table(list(columns), rows), *resizes]))
    return "\n\n".join(parts) or "No jobs."
