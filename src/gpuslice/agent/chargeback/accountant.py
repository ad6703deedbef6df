"""Opens an account when a pod gets its cards, and closes it when they are released.

Prometheus is shown only what is on disk, so no counter is lower after a crash. A closed account is
shown for a while longer, so a pod that starts and ends between two scrapes still counts.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from pathlib import Path
from typing import NoReturn

from gpuslice.agent.chargeback.accounts import Account, AccountFile
from gpuslice.agent.grants.guard import Guard
from gpuslice.agent.usage.meter import Usage
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.grants import by_card, charge
from gpuslice.core.model.quotas import ONE_CARD
from gpuslice.core.model.units import MIB
from gpuslice.files.warnings import warn_once
from gpuslice.kube.service import woken

MOST_CLOSED = 1000
SHOWN_SECONDS = 900  # from the first scrape after it was closed, so that every replica gets it
_SAVE_SECONDS = 5
_MOST_GUESSED_SECONDS = 30
_MOST_STARTING_SECONDS = 60
_STARTED_AFTER_SECONDS = 2  # of use, since a context comes before the allocations

_Key = tuple[str, str]  # a pod's UID, and a model


class Accountant:
    def __init__(
        self, guard: Guard, state_dir: Path, label_keys: Sequence[str], clock: Callable[[], float]
    ) -> None:
        self._guard = guard
        self._label_keys = label_keys
        self._clock = clock
        # Two files, since the closed accounts are many and seldom change.
        self._open_file = AccountFile(state_dir / "accounts/open.json")
        self._closed_file = AccountFile(state_dir / "accounts/closed.json")
        self._closed = list(self._closed_file.accounts)
        closed = {each.key for each in self._closed}
        self._open = {
            (each.uid, each.model): copy(each)
            for each in self._open_file.accounts
            if each.key not in closed
        }
        self._shown_at: dict[tuple[str, str, float], float] = {}
        self._resumed = False
        self._changed = asyncio.Event()

    def count(self) -> None:
        """Brings the accounts up to now. Call whenever the guard has settled."""
        now, booked = self._clock(), self._booked_cards()
        for key in self._open.keys() - booked.keys():
            account = self._open.pop(key)
            account.advance(now if self._resumed else self._unseen_end(account, now))
            self._closed.append(account)
            self._changed.set()
        del self._closed[:-MOST_CLOSED]
        for key, (owner, cards) in booked.items():
            if key not in self._open:
                self._open[key] = self._opened(key, owner, now)
                self._changed.set()
            self._open[key].advance(now)
            self._open[key].booked_cards = cards
        self._resumed = True

    def see(self, usages: Iterable[Usage]) -> None:
        now = self._clock()
        for key, cards in _used_cards(usages).items():
            if account := self._open.get(key):
                account.advance(now)
                if cards != account.used_cards and _is_starting(account, now):
                    self._changed.set()  # or a restart would go on from no use at all
                account.used_cards, account.measured_at = cards, now

    def pod_starts(self) -> bool:
        """Whether a new pod's use is about to rise, so that it is worth measuring often."""
        now = self._clock()
        return any(_is_starting(each, now) for each in self._open.values())

    def show(self) -> list[Account]:
        """The accounts for a scrape."""
        now, shown_at = self._clock(), self._shown_at
        saved, closed = self._open_file.accounts, self._closed_file.accounts
        self._shown_at = {each.key: shown_at.get(each.key, now) for each in closed}
        return [*closed, *(each for each in saved if each.key not in self._shown_at)]

    async def save(self) -> None:
        now = self._clock()
        self._closed = [
            each for each in self._closed if now - self._shown_at.get(each.key, now) < SHOWN_SECONDS
        ]
        closed, still_open = tuple(self._closed), tuple(map(copy, self._open.values()))
        try:
            # In this order, a crash between the two leaves an account in both, and not in neither.
            await asyncio.to_thread(self._closed_file.save, closed)
            await asyncio.to_thread(self._open_file.save, still_open)
        except OSError as error:
            warn_once(f"the counters of card-time wait until they can be saved: {error.strerror}")

    async def keep_saving(self) -> NoReturn:
        while True:
            await self.save()
            await woken(self._changed, _SAVE_SECONDS)

    def _booked_cards(self) -> dict[_Key, tuple[str, float]]:
        """Each pod's name, and its cards as a quota counts them. A missing card costs nothing."""
        cards = {card.uuid: card for card in self._guard.cards}
        found: dict[_Key, tuple[str, float]] = {}
        for uid, booking in self._guard.bookings().items():
            for uuid, grants in by_card(booking.grants).items():
                if card := cards.get(uuid):
                    part = charge(tuple(grants), [card]).card_parts / ONE_CARD
                    _, others = found.get((uid, card.model), ("", 0))
                    found[uid, card.model] = booking.owner, others + part
        return found

    def _opened(self, key: _Key, owner: str, now: float) -> Account:
        uid, model = key
        pod = self._guard.tenants.answering_for(uid)
        labels = pod.metadata.labels if pod else self._guard.foreign_pods.labels.get(uid, {})
        return Account(
            uid=uid,
            pod=owner,
            model=model,
            labels={name: labels[name] for name in self._label_keys if name in labels},
            since=now,
            until=now,
            used_cards=0 if pod and not pod.started else None,
            measured_at=now,
        )

    def _unseen_end(self, account: Account, now: float) -> float:
        """When a pod ended while no agent ran. Of a deleted pod, nothing is left to tell it."""
        if (finished := self._guard.finished_at(account.uid)) is not None:
            return min(now, finished + 1)  # kubelet rounds down to seconds
        return account.until + min((now - account.until) / 2, _MOST_GUESSED_SECONDS)


def _is_starting(account: Account, now: float) -> bool:
    return (
        account.used_cards is not None
        and account.used <= account.used_cards * _STARTED_AFTER_SECONDS
        and now - account.since < _MOST_STARTING_SECONDS
    )


def _used_cards(usages: Iterable[Usage]) -> dict[_Key, float | None]:
    on_cards: dict[tuple[str, str], list[Usage]] = defaultdict(list)
    for usage in usages:
        on_cards[usage.pod, usage.card.uuid].append(usage)
    found: dict[_Key, float | None] = {}
    for (uid, _), containers in on_cards.items():
        card = containers[0].card
        samples = [each.sample for each in containers if each.sample]  # the rest have not started
        others = found.get((uid, card.model), 0)
        if others is None or not card.usable_mib or any(e.used_bytes is None for e in samples):
            found[uid, card.model] = None
        else:
            memory = sum(each.used_bytes or 0 for each in samples) / MIB / card.usable_mib
            compute = sum(each.compute or 0 for each in samples) / FULL_COMPUTE
            found[uid, card.model] = others + max(memory, compute)
    return found
