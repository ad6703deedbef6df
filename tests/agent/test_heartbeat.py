"""The agent's Lease."""

import asyncio
from types import SimpleNamespace

import pytest

from gpuslice.agent import heartbeat
from gpuslice.agent.publisher import Publisher
from gpuslice.kube.annotations import Inventory
from tests.builders import cards, kube_node, node


class Agent:
    """Its API server answers the calls that `hangs` does not pick."""

    def __init__(self, hangs):
        self.calls, self.hangs, self.cards = [], hangs, ()
        guard = SimpleNamespace(
            node="a", inventory=lambda: Inventory(cards=self.cards), records={}, pods={}
        )
        self.publisher = Publisher(self, guard)
        self.publisher.see_node(kube_node(node(8000, name="a")))
        self.heartbeat = heartbeat.Heartbeat(self, "gpuslice", self.publisher)
        self.heartbeat.set_serving(True)

    async def _call(self, what):
        self.calls.append(what)
        if self.hangs(self.calls):
            await asyncio.Event().wait()
        await asyncio.sleep(0.01)

    async def annotate(self, *_):
        await self._call("inventory")
        self.calls.append("written")

    async def patch(self, _, lease):
        await self._call("serving" if lease["spec"]["holderIdentity"] else "closed")

    def run_until(self, done):
        async def run():
            async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
                parts = [tasks.create_task(each.run()) for each in (self.heartbeat, self.publisher)]
                while not done(self.calls):  # noqa: ASYNC110 - `done` also acts
                    await asyncio.sleep(0.001)
                for part in parts:
                    part.cancel()

        asyncio.run(run())
        return self.calls


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(heartbeat, "_RENEW_SECONDS", 0.05)


def test_the_first_heartbeat_follows_the_inventory_and_the_last_closes_the_node():
    calls = Agent(lambda _: False).run_until(lambda calls: "serving" in calls)
    assert (calls[:3], calls[-1]) == (["inventory", "written", "serving"], "closed")


def test_a_heartbeat_on_a_connection_that_died_in_silence_is_sent_again():
    agent = Agent(lambda calls: calls == ["inventory", "written", "serving"])
    assert agent.run_until(lambda calls: len(calls) > 3)[2:4] == ["serving", "serving"]


def test_a_node_write_that_hangs_delays_no_heartbeat_until_the_inventory_is_stale(monkeypatch):
    agent = Agent(lambda calls: calls[-1] == "inventory" and "written" in calls)

    def done(calls):
        if "serving" in calls:
            agent.cards = cards(4000)
            agent.publisher.wake()
        if calls[-4:] == ["inventory", *["serving"] * 3]:
            monkeypatch.setattr(heartbeat, "_STALE_SECONDS", 0)
        return "closed" in calls

    calls = agent.run_until(done)
    assert (calls.count("inventory"), calls.count("written")) == (2, 1)
    assert calls.count("serving") >= 4
