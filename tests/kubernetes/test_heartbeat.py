"""The agent's Lease."""

import asyncio
from types import SimpleNamespace

from gpuslice.agent import publisher
from gpuslice.kube.annotations import Inventory
from tests.builders import kube_node, node


def test_a_heartbeat_on_a_connection_that_died_in_silence_is_sent_again(monkeypatch):
    monkeypatch.setattr(publisher, "_RENEW_SECONDS", 0.01)
    sent = []

    class Api:
        async def annotate(self, *_):
            pass

        async def patch(self, path, _):
            sent.append(path.rpartition("/leases/")[2])
            if len(sent) == 1:
                await asyncio.Event().wait()

    guard = SimpleNamespace(inventory=lambda: Inventory(cards=()), records={}, pods={})
    beating = publisher.Publisher(Api(), guard, "a", "gpuslice")
    beating.see_node(kube_node(node(8000, name="a")))
    asyncio.run(asyncio.wait_for(beating.publish(), 20))
    assert sent == ["a", "a"]
