"""The views against a local stand-in for the API server."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import timedelta
from email.utils import format_datetime

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuslice.cli.current_cluster import take_snapshot
from gpuslice.core.model.errors import InputError
from gpuslice.core.placing.policies import BestFit
from gpuslice.kube.objects import Condition, KubeNode
from gpuslice.kube.pod_groups import VolcanoGroup
from gpuslice.views.overview.build import Viewer
from gpuslice.views.overview.lookup import about_pod
from gpuslice.views.overview.sources import Origin, open_source
from tests.builders import node, pod
from tests.cluster.groups import group
from tests.dialects.others import their_node
from tests.offline.test_batch_holders import TOTALS, device
from tests.views.dumps import Dump
from tests.views.overview.test_gangs import one_done_and_one_to_replace


class Server:
    def __init__(self, dump):
        self.dump, self.status, self.methods = dump, {}, set()
        self.events = {kind: asyncio.Queue() for kind in dump.lists()}

    async def answer(self, request):
        self.methods.add(request.method)
        kind = request.path.rpartition("/")[2]
        if request.path.count("/") == 2:  # an API group's versions
            is_served = kind == VolcanoGroup.API_GROUP and "podgroups" in self.events
            return web.json_response({"versions": [{"version": "v1beta1"}] * is_served})
        if kind not in self.events:
            full_name = f"{request.path.split('/')[4]}/{kind}"
            found = [each for each in self.dump.pods if each.full_name == full_name]
            return web.Response(
                body=msgspec.json.encode(found and found[0]), status=200 if found else 404
            )
        if kind in self.status:
            return web.json_response({"message": f"no {kind}"}, status=self.status[kind])
        if "watch" in request.query:
            return web.Response(body=msgspec.json.encode(await self.events[kind].get()) + b"\n")
        items = [group(VolcanoGroup, 2)] if kind == "podgroups" else self.dump.lists()[kind]
        for term in request.query.get("fieldSelector", "").split(",") if kind == "pods" else ():
            items = [each for each in items if term != f"status.phase!={each.status.phase}"]
        if (selector := request.query.get("labelSelector", "")).startswith("!"):
            items = [e for e in items if selector[1:] not in e["metadata"].get("labels", {})]
        date = {"Date": format_datetime(self.dump.now, usegmt=True)}
        return web.Response(
            body=msgspec.json.encode({"metadata": {}, "items": items}), headers=date
        )

    def tell(self, kind, event, item):
        self.events[kind].put_nowait({"type": event, "object": item})


@asynccontextmanager
async def serving(dump, folder):
    server, app = Server(dump), web.Application()
    app.router.add_route("*", "/{path:.*}", server.answer)
    async with TestServer(app) as http:
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{http.port}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [
                {"name": "x", "context": {"cluster": "c", "user": "u", "namespace": "ml"}}
            ],
            "current-context": "x",
        }
        (folder / "no-kubeconfig").write_text(json.dumps(config))
        yield server
    assert server.methods == {"GET"}


async def until(viewer, check):
    async with asyncio.timeout(30):
        while not check(overview := await viewer.view()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return overview


def used(overview):
    return {t.owner: t.used_mib for card in overview.cards for t in card.tenants}


def test_it_follows_pods_and_usage_and_says_when_it_no_longer_can(tmp_path):
    dump = Dump(node(16000))
    first = dump.run(pod("first", 1000), used_mib=100)
    dump.ages["a"] = 3600  # the node's clock is wrong

    async def scenario():
        async with serving(dump, tmp_path) as server, open_source(Origin()) as source:
            viewer = Viewer(source, 600)
            assert used(await viewer.view()) == {"default/first": None}
            server.tell("pods", "ADDED", dump.run(pod("second", 1000), used_mib=200))
            server.tell("pods", "DELETED", first)
            dump.pods.remove(first)
            dump.ages["a"] = 3595
            server.tell("leases", "MODIFIED", dump.lease("a"))
            await until(viewer, lambda found: used(found) == {"default/second": 200})

            server.status["pods"] = 503
            server.tell("pods", "ERROR", {"code": 410})
            stale = await until(viewer, lambda found: "no pods" in (found.out_of_date or ""))
            assert "default/second" in used(stale)
            server.status.clear()
            await until(viewer, lambda found: not (found.notes or found.out_of_date))

    asyncio.run(scenario())


def test_leases_and_quotas_can_be_done_without_and_pods_cannot(tmp_path):
    dump = Dump(node(16000))
    dump.run(pod("p", 1000), used_mib=100)

    async def scenario():
        async with serving(dump, tmp_path) as server:
            server.status = {"leases": 403, "resourcequotas": 403}
            async with open_source(Origin()) as source:
                overview = await Viewer(source, 600).view()
            assert used(overview) == {"default/p": None}
            assert not overview.cards[0].agent_silent
            assert [note.partition(",")[0] for note in overview.notes] == [
                "Usage is not known",
                "Quotas are not counted",
            ]
            for status, words in ((403, "viewer"), (500, "--cluster FILE")):
                server.status = {"pods": status}
                with pytest.raises(InputError, match=words):
                    async with open_source(Origin()):
                        pass

    asyncio.run(scenario())


def test_explain_uses_the_current_namespace_and_needs_no_more_than_the_pod(tmp_path):
    dump, waiting = Dump(node(16000)), pod("p", 20000)
    dump.now -= timedelta(hours=1)  # the user's clock is fast
    waiting.metadata.namespace = "ml"
    waiting.status.conditions = [Condition("PodScheduled", "Unschedulable", "refused by gpuslice.")]
    dump.pods.append(waiting)

    async def scenario():
        async with serving(dump, tmp_path) as server:
            (found,), _ = await about_pod(Origin(), None, "p", BestFit(), 600)
            assert found.changes == ["Lower gpuslice.io/memory to 16000Mi (a, card 0)."]
            with pytest.raises(InputError, match="no pod p in the namespace web"):
                await about_pod(Origin(), "web", "p", BestFit(), 600)
            server.status = {"nodes": 403, "pods": 403}
            (found,), _ = await about_pod(Origin(), None, "p", BestFit(), 600)
            assert found.summary.startswith("The scheduler says: refused by gpuslice.")

    asyncio.run(scenario())


def test_of_the_pods_that_have_succeeded_only_members_are_kept_and_they_count(tmp_path):
    dump = one_done_and_one_to_replace()
    dump.wait(pod("unrelated", 1000)).status.phase = "Succeeded"

    async def scenario():
        async with serving(dump, tmp_path), open_source(Origin()) as source:
            assert [each.name for each in (await source.look()).cluster.pods] == ["done", "again"]
            (waiting,) = (await Viewer(source, 600).view()).waiting
            assert waiting.reason.startswith("There is room for it and its gang")

    asyncio.run(scenario())


def test_plan_and_the_views_read_pod_groups(tmp_path):
    name = "default/g (Volcano)"

    async def until_its_size_is(size, source):
        async with asyncio.timeout(30):
            while (await source.look()).cluster.groups.size_of(name) != size:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    async def scenario():
        async with serving(Dump(node(16000)), tmp_path) as server:
            server.events["podgroups"] = asyncio.Queue()
            assert (await asyncio.to_thread(take_snapshot, [])).groups.size_of(name) == 2
            async with open_source(Origin()) as source:
                assert (await source.look()).cluster.groups.size_of(name) == 2
                for event, size in (("MODIFIED", 3), ("DELETED", None)):
                    server.tell("podgroups", event, group(VolcanoGroup, 3))
                    await until_its_size_is(size, source)

    asyncio.run(scenario())


def test_koordinators_devices_are_read_and_can_be_done_without(tmp_path):
    dump = Dump()
    dump.nodes["a"] = msgspec.convert(their_node(capacity=TOTALS), KubeNode)
    lists = dump.lists() | {"devices": [device((0, 7184, True), (1, 23034, True))]}
    dump.lists = lambda: lists

    async def sizes():
        async with open_source(Origin()) as source:
            clusters = (await source.look()).cluster, await asyncio.to_thread(take_snapshot, [])
        return [[card.total_mib for card in each.records["a"].cards] for each in clusters]

    async def scenario():
        async with serving(dump, tmp_path) as server:
            assert await sizes() == [[7184, 23034]] * 2
            server.status["devices"] = 403
            assert await sizes() == [[15109, 15109]] * 2

    asyncio.run(scenario())
