"""When the overview is worked out, on a clock that the test moves."""

import asyncio

from gpuslice.offline.cluster import Cluster
from gpuslice.views.overview.build import Worked
from gpuslice.views.overview.report import Overview
from gpuslice.views.overview.snapshot import Snapshot
from gpuslice.views.web.latest import REST_SECONDS, Latest


class Source:
    """Each look takes `cost` seconds, and its overview is named after its number."""

    def __init__(self, cost):
        self.cost, self.now, self.looks, self.error = cost, 0.0, 0, None
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self.latest = Latest(self.view, lambda: self.now)

    async def view(self):
        self.looks += 1
        await self.may_answer.wait()
        self.now += self.cost
        if self.error:
            raise self.error
        overview = Overview(source=str(self.looks), at=None, cards=[], waiting=[], notes=[])
        return Worked(overview, Snapshot("", Cluster(), None))

    async def ask(self, after=0, tabs=1):
        self.now += after
        await asyncio.gather(*(self.latest.freshen() for _ in range(tabs)))
        return self.latest.picture.overview.source


def test_tabs_share_one_look_and_none_is_taken_until_one_asks():
    async def story():
        cluster = Source(cost=0)
        await cluster.latest.start()
        assert await cluster.ask(after=REST_SECONDS - 0.1) == "1"
        assert await cluster.ask(after=3600, tabs=10) == "2"
        assert (cluster.looks, cluster.latest.staleness) == (2, None)

    asyncio.run(story())


def test_slow_work_is_rested_from_and_not_waited_for_and_an_old_picture_says_so():
    async def story():
        cluster = Source(cost=8)
        await cluster.latest.start()
        cluster.may_answer.clear()
        await cluster.ask(after=7)
        assert (cluster.looks, cluster.latest.staleness) == (1, None)
        assert await cluster.ask(after=600) == "1"
        assert "615 s old" in cluster.latest.staleness
        cluster.may_answer.set()
        async with asyncio.timeout(20):
            while await cluster.ask() == "1":
                pass
        assert (cluster.looks, cluster.latest.staleness) == (2, None)

    asyncio.run(story())


def test_a_bug_keeps_the_last_picture_and_is_logged(caplog):
    async def story():
        cluster = Source(cost=0)
        await cluster.latest.start()
        cluster.error = KeyError("lost")
        assert await cluster.ask(after=REST_SECONDS) == "1"
        assert "failed" in cluster.latest.staleness
        cluster.error = None
        assert await cluster.ask(after=REST_SECONDS) == "3"
        assert cluster.latest.staleness is None

    asyncio.run(story())
    assert "KeyError: 'lost'" in caplog.text
