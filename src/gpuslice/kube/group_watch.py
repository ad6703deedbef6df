"""Listing and following PodGroups, whose kinds may be installed and removed at any time."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.pod_groups import PodGroup
from gpuslice.kube.watch import Follower

_LOOK_SECONDS = 5.0
_FORBIDDEN, _NOT_FOUND = 403, 404


class _Version(Struct):
    version: str


class _ApiGroup(Struct):
    versions: list[_Version] = []  # the preferred one first


class GroupList(NamedTuple):
    groups: list[PodGroup] | None  # None after a failure that says nothing about them
    unread: str = ""  # why there is no list
    path: str = ""
    version: str = ""
    is_served: bool = True


async def list_groups(api: Api, kind: type[PodGroup]) -> GroupList:
    """In whichever version the cluster serves, since those of alpha APIs come and go."""
    root, plural = f"/apis/{kind.API_GROUP}", f"podgroups.{kind.API_GROUP}"
    try:
        for each in await _versions(api, root):
            path = f"{root}/{each.version}/podgroups"
            try:
                groups, version = await api.list(path, kind)
            except ApiError as error:
                if error.status != _NOT_FOUND:
                    raise
            else:
                return GroupList(groups, "", path, version)
    except ApiError as error:
        if error.status == _FORBIDDEN:
            return GroupList([], f"it is forbidden to list {plural}")
        return GroupList(None, str(error))
    return GroupList([], f"{plural} is not installed in the cluster", is_served=False)


async def _versions(api: Api, root: str) -> list[_Version]:
    try:
        return (await api.get(root, _ApiGroup)).versions
    except ApiError as error:
        if error.status != _NOT_FOUND:
            raise
        return []


@dataclass(kw_only=True)
class GroupWatch(Follower[PodGroup]):
    """A list that fails counts as an answer, so that nothing waits for another system's API."""

    on_list: Callable[[GroupList], None]
    path: str = ""
    _unread: str = field(default="", init=False)

    async def _list(self, api: Api) -> str:
        found = await list_groups(api, self.shape)
        self.path, self._unread = found.path, found.unread
        self.on_list(found)
        return found.version

    async def _follow(self, api: Api) -> None:
        if self._unread:
            while time.monotonic() < self._list_at:
                await asyncio.sleep(_LOOK_SECONDS)
                if (await list_groups(api, self.shape)).unread != self._unread:
                    self._list_at = 0
            return
        try:
            await super()._follow(api)
        except ApiError as error:
            if error.status not in (_FORBIDDEN, _NOT_FOUND):
                raise
            # The kind is gone, or may be listed and not watched.
            await asyncio.sleep(_LOOK_SECONDS)
            self._list_at = 0
