"""The work that follows from the cycle's decisions, for the loops that call the API server."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Todo:
    """The UIDs of pods that need one kind of work, each once and in order."""

    uids: dict[str, None] = field(default_factory=dict)
    news: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, uid: str) -> None:
        self.uids[uid] = None
        self.news.set()

    def take(self) -> str | None:
        uid = next(iter(self.uids), None)
        if uid is not None:
            del self.uids[uid]
        return uid

    async def next(self) -> str:
        while (uid := self.take()) is None:
            self.news.clear()
            await self.news.wait()
        return uid


@dataclass
class Work:
    bind: Todo = field(default_factory=Todo)
    wake: Todo = field(default_factory=Todo)  # kube-scheduler should try them again
    promise: Todo = field(default_factory=Todo)  # note the room that is kept, and evict for it
    report: Todo = field(default_factory=Todo)  # say why they wait
    allocate: Todo = field(default_factory=Todo)  # kube-scheduler will look at their claims
    resize: Todo = field(default_factory=Todo)  # running pods, whose orders may be out of date

    def __iter__(self) -> Iterator[Todo]:
        return iter((self.bind, self.wake, self.promise, self.report, self.allocate, self.resize))
