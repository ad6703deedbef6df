"""Following PodGroups on a local server whose API for them comes, fails and goes."""

import asyncio
import json
import logging

from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuslice.cluster.pod_groups import PodGroups, UnreadableGang
from gpuslice.kube import group_watch
from gpuslice.kube.pod_groups import KubernetesGroup
from gpuslice.scheduler.group_watches import group_watches
from tests.cluster.groups import LINKS, group, typed_member
from tests.kube.servers import api_at

ROOT = "/apis/scheduling.k8s.io"


class Server:
    """As in Kubernetes, the preferred version of the API group has no PodGroups."""

    def __init__(self):
        self.status, self.size, self.events = 404, 2, asyncio.Queue()

    async def answer(self, request):
        if request.path == ROOT:
            return web.json_response({"versions": [{"version": "v1"}, {"version": "v1alpha2"}]})
        if request.path != f"{ROOT}/v1alpha2/podgroups":
            return web.Response(status=404)
        if self.status != 200:
            return web.json_response({"message": "not now"}, status=self.status)
        if "watch" in request.query:
            return web.Response(text=await self.events.get())
        return web.json_response({"metadata": {}, "items": [group(KubernetesGroup, self.size)]})

    def resize(self, size):
        self.size, changed = size, group(KubernetesGroup, size)
        self.events.put_nowait(json.dumps({"type": "MODIFIED", "object": changed}) + "\n")


def test_groups_are_followed_whenever_they_are_served(monkeypatch, caplog):
    monkeypatch.setattr(group_watch, "_LOOK_SECONDS", 0.01)
    caplog.set_level(logging.WARNING)
    groups, pod = PodGroups(), typed_member(**LINKS[KubernetesGroup])

    def said():
        try:
            return f"of {groups.gang_of(pod).size}"
        except UnreadableGang as error:
            return str(error)

    async def until(words):
        async with asyncio.timeout(30):
            while words not in said():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def scenario():
        server, app, watch = Server(), web.Application(), next(group_watches(groups))
        app.router.add_get("/{path:.*}", server.answer)
        async with TestServer(app) as http, api_at(http.make_url("")) as api:
            task = asyncio.create_task(watch.run(api))
            await watch.listed.wait()
            assert said().endswith("podgroups.scheduling.k8s.io is not installed in the cluster")
            server.status = 403
            await until("it is forbidden to list podgroups.scheduling.k8s.io")
            server.status = 200
            await until("of 2")
            server.resize(3)
            await until("of 3")

            # A new leader gets its answer, and the last list stands.
            server.status = 500
            await watch.list_again()
            assert said() == "of 3"
            server.status = 404
            await until("is not installed")
            task.cancel()

    asyncio.run(scenario())
    assert [record.getMessage().partition(": ")[2] for record in caplog.records] == [
        "it is forbidden to list podgroups.scheduling.k8s.io",
        "the API server answered 500: not now",
    ]
