"""Asking the leading scheduler for moves, and following them."""

import asyncio
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from gpuslice.cluster.defrag import records
from gpuslice.cluster.defrag.records import Moved, Progress, Record, Request, State
from gpuslice.core.model.errors import InputError
from gpuslice.files import stored
from gpuslice.kube.api import Api, ApiError
from gpuslice.views.defrag.report import Report, Wish

_POLL_SECONDS = 0.3
ANSWER_SECONDS = 30

Say = Callable[[str], None]


async def apply(wish: Wish, namespace: str, say: Say) -> Report:
    """Raises InputError if the request cannot be made, or no scheduler takes it."""
    api = Api.connect()
    try:
        return await Applying(api, namespace, say).run(wish)
    except ApiError as error:
        hints = {
            403: f". It takes the Role {records.NAME} in the namespace {namespace}",
            404: f". Is gpuslice installed in the namespace {namespace}, and upgraded?",
        }
        raise InputError(
            f"cannot ask for moves: {error}{hints.get(error.status or 0, '')}"
        ) from error
    finally:
        await api.close()


class Applying:
    def __init__(self, api: Api, namespace: str, say: Say) -> None:
        self._api, self._namespace, self._say = api, namespace, say
        self._path = records.record_path(namespace)
        self._moves: list[Moved] = []
        self._shown: object = None

    async def run(self, wish: Wish) -> Report:
        asked = Request(
            id=str(uuid.uuid4()),
            aim=wish.aim,
            nodes=wish.nodes,
            pod=wish.pod_in(self._api.namespace or "default"),
            most_moves=wish.most_moves,
            renewed=0,
        )
        await self._write(asked, asked)
        try:
            last = await self._follow(asked)
        finally:  # also on Ctrl-C. A request that stays is void once it is no longer renewed.
            with suppress(ApiError, InputError):
                await self._write(asked, None)
        return Report(
            moves=self._moves,
            freed_cards=last.freed_cards,
            freed_nodes=last.freed_nodes,
            shortfall=last.message,
        )

    async def _follow(self, asked: Request) -> Progress:
        renewed_at = heard_at = time.monotonic()
        heard = (await self._api.get(self._path, Record)).progress()
        latest = None
        while True:
            try:
                if time.monotonic() - renewed_at >= records.RENEW_SECONDS:
                    await self._write(asked, asked)
                    renewed_at = time.monotonic()
                progress = (await self._api.get(self._path, Record)).progress()
            except ApiError as error:
                if error.refused:
                    raise
                progress = heard
            if progress != heard:
                heard, heard_at = progress, time.monotonic()
            if progress and progress.id == asked.id:
                self._show(latest := progress)
                if progress.state is not State.RUNNING:
                    return progress
            elif progress and progress.underway and self._shown is None:
                self._shown = progress.underway.uid
                self._say(f"waiting for the move of {progress.underway.move.pod} to end")
            silence = time.monotonic() - heard_at
            if latest and silence > records.SILENCE_SECONDS:
                return replace(latest, message="the scheduler has stopped answering")
            if not latest and silence > ANSWER_SECONDS:
                raise InputError(
                    f"no scheduler has answered in {ANSWER_SECONDS} s, so nothing was moved. "
                    f"`gpuslice doctor` checks the one in the namespace {self._namespace}"
                )
            await asyncio.sleep(_POLL_SECONDS)

    def _show(self, progress: Progress) -> None:
        new = progress.moves - len(self._moves)
        for move in progress.last_moves[-new:] if new > 0 else ():
            self._moves.append(move)
            self._say(f"{move.replacement} is ready on {move.to}, in the place of {move.pod}")
        if (underway := progress.underway) and underway.uid != self._shown:
            self._shown, move = underway.uid, underway.move
            self._say(f"moving {move.pod} from {move.source} to {move.to}")

    async def _write(self, ours: Request, new: Request | None) -> None:
        """Never in the place of another's request that is still being renewed."""
        while True:
            record = await self._api.get(self._path, Record)
            now, other = int(self._api.now().timestamp()), record.request()
            if other and other.id != ours.id and other.is_live(now):
                raise InputError(
                    "another `gpuslice defrag --apply` is running, or was killed within the last "
                    f"{records.SILENCE_SECONDS} s"
                )
            text = stored.encode(replace(new, renewed=now)) if new else None
            version = {"resourceVersion": record.metadata.resource_version}
            try:
                return await self._api.patch(
                    self._path, {"metadata": version, "data": {records.REQUEST: text}}
                )
            except ApiError as error:
                if error.status != 409:
                    raise
