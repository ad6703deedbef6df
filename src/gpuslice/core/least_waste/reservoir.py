"""A fair sample of things that come one by one. Lists of pods come sorted by namespace, so neither
their start nor their end would be one."""

import random
from typing import Generic, TypeVar

T = TypeVar("T")


class Reservoir(Generic[T]):
    def __init__(self, size: int) -> None:
        self.kept: list[T] = []
        self._size = size
        self._seen = 0
        self._chance = random.Random(0)

    def offer(self, item: T) -> None:
        self._seen += 1
        if len(self.kept) < self._size:
            self.kept.append(item)
        elif (at := self._chance.randrange(self._seen)) < self._size:
            self.kept[at] = item

    def shuffled(self) -> list[T]:
        self._chance.shuffle(self.kept)
        return self.kept
