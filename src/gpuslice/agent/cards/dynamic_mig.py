"""Making MIG instances for pods, and destroying them afterwards.

An instance is written down as ours before it is made, and struck off after it is destroyed. So a
crash at any point leaves nothing that we do not know of, and we destroy nothing of anyone else's.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from gpuslice.agent.cards.mig_specs import MigSpecs
from gpuslice.agent.grants.records import Record
from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.mig import Instance
from gpuslice.files import stored
from gpuslice.files.warnings import warn_once
from gpuslice.hardware.driver import nvml_mig
from gpuslice.kube.annotations import MadeInstances

T = TypeVar("T")

log = logging.getLogger(__name__)

_Place = tuple[str, Instance]  # with its card's UUID


class DynamicMig:
    def __init__(self, state_dir: Path, specs: MigSpecs, boot: str) -> None:
        self._journal = state_dir / "mig.json"
        self._specs = specs
        self._boot = boot
        self._ours: frozenset[_Place] = frozenset()
        self._stuck: set[_Place] = set()
        self._thread = ThreadPoolExecutor(1)

    def recover(self, published: MadeInstances | None, records: Iterable[Record]) -> None:
        """Reloads which instances are ours: from the journal, or else the node and the records."""
        rebuilt: set[_Place] = set()
        try:
            made: MadeInstances | None = stored.decode(
                self._journal.read_bytes(), MadeInstances, str(self._journal)
            )
        except stored.NewerFormat:
            raise
        except (FileNotFoundError, stored.UnreadableRecord):
            made, rebuilt = published, _places(each for each in records if each.recovered)
        if made is not None and made.boot == self._boot:
            rebuilt |= {(card, each) for card, own in made.instances.items() for each in own}
        self._write(frozenset(rebuilt))  # even if empty, so that a missing file means a wiped disk

    def made(self) -> MadeInstances | None:
        return self._described(self._ours) if self._ours else None

    def in_turn(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Runs `work` on the one thread that touches instances, so that none is seen half made.

        The work is queued at once, so none sees older records than the work before it did.
        """
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def provide(
        self, record: Record, records: Mapping[str, Record], cards: Sequence[Card]
    ) -> None:
        """Makes the pod's instances, before each container starts, since a reboot removes them."""
        if _places([record]):
            current = dict(records)
            await self.in_turn(lambda: self._provide(record, current, cards))

    def has_spec(self, record: Record) -> bool:
        """Whether the CDI spec of the pod's instances is there, if it needs one."""
        return not _places([record]) or self._specs.are_written(record)

    def sweep(self, records: Mapping[str, Record]) -> None:
        """Destroys our instances that no granted record needs. Call through `in_turn`."""
        wanted = _places(record for record in records.values() if not record.waiting)
        self._stuck = set()
        for card, instance in self._ours - wanted:
            try:
                nvml_mig.destroy(card, instance)
                self._write(self._ours - {(card, instance)})
            except (InputError, OSError) as error:
                warn_once(f"{error}; it is tried again, and its slices stay taken meanwhile")
                self._stuck.add((card, instance))
            else:
                log.info("destroyed %s at slice %d of %s", instance.profile, instance.start, card)
        self._specs.keep_only(records.values())

    def marked(self, card: Card) -> Card:
        """The card, with no devices on our instances so that none passes for a fixed one. Call
        through `in_turn`."""
        ours = [(place[1], place in self._stuck) for place in self._ours if place[0] == card.uuid]
        instances = tuple(
            next((replace(own, unusable=stuck) for own, stuck in ours if own.is_at(each)), each)
            for each in card.instances
        )
        return replace(card, instances=instances)

    def _provide(
        self, record: Record, records: Mapping[str, Record], cards: Sequence[Card]
    ) -> None:
        self.sweep(records)
        accesses = {place: self._ensure(*place) for place in _places([record])}
        self._specs.write(record, accesses, cards)

    def _ensure(self, card: str, instance: Instance) -> list[nvml_mig.Access]:
        if (card, instance) not in self._ours:
            if nvml_mig.exists(card, instance):
                raise InputError(
                    f"the pod's place for {instance.profile} on {card} is taken by an instance "
                    "that gpuslice did not make; destroy that, or delete the pod"
                )
            self._write(self._ours | {(card, instance)})
            log.info("making %s at slice %d of %s", instance.profile, instance.start, card)
        try:
            return nvml_mig.ensure(card, instance)
        except InputError:
            with suppress(InputError):
                if not nvml_mig.exists(card, instance):
                    self._write(self._ours - {(card, instance)})
            raise

    def _write(self, ours: frozenset[_Place]) -> None:
        self._journal.parent.mkdir(parents=True, exist_ok=True)
        stored.write_atomically(self._journal, stored.encode(self._described(ours)).encode())
        self._ours = ours

    def _described(self, ours: frozenset[_Place]) -> MadeInstances:
        by_card: dict[str, tuple[Instance, ...]] = {}
        for card, instance in sorted(ours, key=lambda place: (place[0], place[1].start)):
            by_card[card] = (*by_card.get(card, ()), instance)
        return MadeInstances(boot=self._boot, instances=by_card)


def _places(records: Iterable[Record]) -> set[_Place]:
    grants = (grant for record in records for grant in record.grants)
    return {(grant.uuid, grant.mig) for grant in grants if grant.mig and grant.mig.to_be_made}
