"""Evicting the pods that agents have marked.

An agent does not evict by itself, since no admission policy can hold that right to one node.
"""

import asyncio
from collections.abc import Callable, Set
from typing import NoReturn

from gpuslice.cluster.claims.index import Claims
from gpuslice.cluster.holdings import takes_slots
from gpuslice.kube.annotations import EVICT
from gpuslice.kube.api import Api
from gpuslice.kube.events import evict_and_tell
from gpuslice.kube.objects import Pod
from gpuslice.kube.service import woken

_RETRY_SECONDS = 10.0


class Evictions:
    def __init__(self, api: Api, leads: Callable[[], bool], claims: Claims) -> None:
        self._claims = claims
        self._api = api
        self._leads = leads
        self._marked: dict[str, Pod] = {}
        self._has_news = asyncio.Event()

    def see(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        is_marked = EVICT in pod.metadata.annotations and self._may_have_cards(pod)
        if not is_marked or pod.metadata.deletion_timestamp or pod.finished:
            self.forget(uid)
            return
        if uid not in self._marked:
            self._has_news.set()
        self._marked[uid] = pod

    def _may_have_cards(self, pod: Pod) -> bool:
        """A pod that has joined a claim has no mark of ours, and may be listed before the claim."""
        return takes_slots(pod) or bool(self._claims.ours(pod)) or self._claims.has_unknown(pod)

    def forget(self, uid: str) -> None:
        self._marked.pop(uid, None)

    def keep_only(self, uids: Set[str]) -> None:
        self._marked = {uid: pod for uid, pod in self._marked.items() if uid in uids}

    async def run(self) -> NoReturn:
        while True:
            await woken(self._has_news, _RETRY_SECONDS)
            await self.act()

    async def act(self) -> None:
        for uid in list(self._marked):
            if (pod := self._marked.get(uid)) and self._leads():
                facts = pod.metadata.annotations[EVICT]
                if await evict_and_tell(self._api, pod.spec.node_name, pod, facts):
                    self.forget(uid)
