"""`--apply` on a fake clock, beside a scheduler that answers as each test says."""

import asyncio
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from gpuslice.cluster.defrag.records import (
    PROGRESS,
    REQUEST,
    Moved,
    Place,
    Progress,
    Record,
    Request,
    State,
)
from gpuslice.core.defrag.moves import Aim
from gpuslice.core.model.errors import InputError
from gpuslice.files import stored
from gpuslice.kube.api import ApiError
from gpuslice.kube.objects import Metadata
from gpuslice.views.defrag import applying
from gpuslice.views.defrag.report import Wish

MOVE = Moved("ml/a", Place("n", 0, (0,)), Place("n", 1, (1,)), "ml/b")


class Server:
    namespace = "ml"

    def __init__(self, monkeypatch):
        self.time, self.version, self.data, self.said = 1000, 0, {}, []
        self.answer = lambda asked: None
        monkeypatch.setattr(applying, "time", SimpleNamespace(monotonic=lambda: self.time))
        monkeypatch.setattr(applying, "asyncio", SimpleNamespace(sleep=self.tick))

    async def tick(self, _):
        self.time += 1
        asked = (await self.get("", Record)).request()
        assert asked.is_live(self.time)
        if progress := self.answer(asked):
            self.data[PROGRESS], self.version = stored.encode(progress), self.version + 1

    def now(self):
        return datetime.fromtimestamp(self.time, UTC)

    async def get(self, path, shape):
        return Record(Metadata(resource_version=str(self.version)), dict(self.data))

    async def patch(self, path, body):
        if body["metadata"]["resourceVersion"] != str(self.version):
            raise ApiError("conflict", 409)
        self.data = {key: text for key, text in (self.data | body["data"]).items() if text}
        self.version += 1

    def apply(self):
        asking = applying.Applying(self, "gpuslice", self.said.append)
        return asyncio.run(asking.run(Wish(Aim.POD, pod="train")))


@pytest.fixture
def server(monkeypatch):
    return Server(monkeypatch)


def test_it_renews_its_request_through_a_long_move_and_then_takes_it_back(server):
    def answer(asked):
        assert asked.pod == "ml/train"
        if server.time < 1200:
            return Progress(id=asked.id, state=State.RUNNING, renewed=server.time)
        return Progress(id=asked.id, state=State.DONE, moves=1, last_moves=[MOVE], freed_cards=1)

    server.answer = answer
    report = server.apply()
    assert (report.moves, report.freed_cards, report.shortfall) == ([MOVE], 1, "")
    assert server.said == ["ml/b is ready on n, card 1, in the place of ml/a"]
    assert REQUEST not in server.data


def test_it_says_so_if_nobody_answers_and_leaves_no_request(server):
    server.data[PROGRESS] = stored.encode(Progress(id="earlier", state=State.DONE))
    with pytest.raises(InputError, match="no scheduler has answered in 30 s"):
        server.apply()
    assert REQUEST not in server.data


def test_it_says_so_if_the_scheduler_falls_silent(server):
    server.answer = lambda asked: Progress(id=asked.id, state=State.RUNNING)
    assert server.apply().shortfall == "the scheduler has stopped answering"


def test_anothers_request_is_replaced_only_once_it_is_void(server):
    other = server.data[REQUEST] = stored.encode(Request(id="x", aim=Aim.CARDS, renewed=990))
    with pytest.raises(InputError, match="another"):
        server.apply()
    assert server.data[REQUEST] == other
    server.time += 60
    server.answer = lambda asked: Progress(id=asked.id, state=State.DONE)
    assert server.apply().moves == []
