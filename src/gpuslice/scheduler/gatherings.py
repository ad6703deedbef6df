"""A gang that has its room, until kube-scheduler has brought each member that goes through it.

No Binding goes out before then, since kube-scheduler may still turn one of them down.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

# With a steering after it, this stays within the time that kube-scheduler gives a call.
WAIT_SECONDS = 10.0


@dataclass(eq=False)
class Gathering:
    gang: str
    members: dict[str, None] = field(default_factory=dict)
    awaited: set[str] = field(default_factory=set)
    calling: set[str] = field(default_factory=set)  # those whose `bind` is waiting now
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    is_complete: bool = False


class Gatherings:
    def __init__(self, on_due: Callable[[str], None]) -> None:
        """`on_due` hears of each member that may be bound now, unless its `bind` is waiting."""
        self.wait_seconds = WAIT_SECONDS
        self._on_due = on_due
        self._of: dict[str, Gathering] = {}
        self._open: dict[str, Gathering] = {}  # by gang

    def __contains__(self, uid: str) -> bool:
        return uid in self._of

    def awaited(self) -> list[str]:
        return [uid for uid, gathering in self._of.items() if uid in gathering.awaited]

    def join(self, gang: str, members: Iterable[str], awaited: Iterable[str]) -> None:
        """A member that is placed while its gang is gathering waits with the others."""
        gathering = self._open.setdefault(gang, Gathering(gang))
        for uid in members:
            gathering.members[uid], self._of[uid] = None, gathering
        gathering.awaited.update(awaited)
        self._check(gathering)

    async def arrive(self, uid: str) -> bool:
        """Waits a while for the others, and returns whether the pod may be bound.

        It need not be here when the last one comes: kube-scheduler has passed it once.
        """
        if (gathering := self._of.get(uid)) is None:
            return True
        gathering.awaited.discard(uid)
        gathering.calling.add(uid)
        try:
            self._check(gathering)
            with suppress(TimeoutError):
                async with asyncio.timeout(self.wait_seconds):
                    await gathering.ended.wait()
        finally:
            gathering.calling.discard(uid)
        return gathering.is_complete

    def leave(self, uid: str, is_needed: bool) -> list[str]:
        """Returns the members that must give their room up without this one."""
        gathering = self._of.pop(uid)
        del gathering.members[uid]
        gathering.awaited.discard(uid)
        if not is_needed:
            self._check(gathering)
            return []
        self._end(gathering)
        return list(gathering.members)

    def _check(self, gathering: Gathering) -> None:
        if not gathering.awaited:
            gathering.is_complete = True
            self._end(gathering)
            for uid in gathering.members:
                if uid not in gathering.calling:
                    self._on_due(uid)

    def _end(self, gathering: Gathering) -> None:
        for uid in gathering.members:
            del self._of[uid]
        del self._open[gathering.gang]
        gathering.ended.set()
