"""Counts of what the scheduler has decided, and how fast.

They are plain numbers, since only the event loop touches them and every pod pays for each count.
"""

import enum
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gpuslice.core.model.errors import InvalidRequest
from gpuslice.kube.api import ApiError
from gpuslice.scheduler.refusals import Reason, Refused

# From a filter on a small cluster to a bind that waits for an agent to steer.
BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 20)


class Verb(enum.StrEnum):
    PLACE = enum.auto()  # one step of the cycle
    FILTER = enum.auto()
    PRIORITIZE = enum.auto()
    BIND = enum.auto()


class Outcome(enum.StrEnum):
    BOUND = enum.auto()
    REFUSED = enum.auto()  # by us
    REJECTED = enum.auto()  # by the API server
    UNKNOWN = enum.auto()  # the API server failed, or did not answer


class Decisions:
    def __init__(self) -> None:
        self.refusals = Counter[Reason]()
        self.binds = Counter[Outcome]()
        self.preemptions = self.victims = self.gangs_timed_out = self.idle_evictions = 0
        self.seconds = dict.fromkeys(Verb, 0.0)
        # The calls in each bucket alone. The last is for those beyond every bound.
        self.calls = {verb: [0] * (len(BUCKET_SECONDS) + 1) for verb in Verb}

    @contextmanager
    def timed(self, verb: Verb) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.took(verb, time.perf_counter() - start)

    @contextmanager
    def binding(self) -> Iterator[None]:
        """Times an attempt to bind a pod, and counts how it ends."""
        try:
            with self.timed(Verb.BIND):
                yield
        except (Refused, InvalidRequest) as error:
            self.refusals[error.reason if isinstance(error, Refused) else Reason.INVALID] += 1
            self.binds[Outcome.REFUSED] += 1
            raise
        except ApiError as error:
            self.binds[Outcome.REJECTED if error.refused else Outcome.UNKNOWN] += 1
            raise
        self.binds[Outcome.BOUND] += 1

    def took(self, verb: Verb, seconds: float) -> None:
        self.seconds[verb] += seconds
        self.calls[verb][bisect_left(BUCKET_SECONDS, seconds)] += 1
