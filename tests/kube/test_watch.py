"""Lists and watches, against a local server that misbehaves in ways the real one seldom does."""

import asyncio
import json

import httpx2 as httpx
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuslice.kube.api import Api
from gpuslice.kube.objects import Pod
from gpuslice.kube.watch import Watch


def pod(name, version="1"):
    return {"metadata": {"name": name, "resourceVersion": version}}


def page(*names, version, more=""):
    metadata = {"resourceVersion": version, "continue": more}
    return json.dumps({"metadata": metadata, "items": [pod(name) for name in names]})


def events(*pairs):
    lines = (json.dumps({"type": kind, "object": each}, ensure_ascii=False) for kind, each in pairs)
    return "".join(f"{line}\n" for line in lines)


def test_a_watch_resumes_where_it_stopped_and_lists_again_after_a_gap():
    bookmark = {**pod("", "13"), "spec": {"containers": None}}
    replies = [
        page("a", version="10", more="next"),
        page("b", version="10"),
        events(
            ("ADDED", pod("c\u2028", "11")), ("DELETED", pod("a", "12")), ("BOOKMARK", bookmark)
        ),
        events(("ERROR", {"code": 410, "message": "too old"})),
        "<html>a proxy's error page</html>",
        page("d", version="20"),
    ]
    asked, seen = [], []

    async def follow():
        finished = asyncio.Event()

        async def answer(request):
            asked.append(request.query.get("resourceVersion") or request.query.get("continue"))
            if not replies:
                finished.set()
            return web.Response(text=replies.pop(0) if replies else "")

        app = web.Application()
        app.router.add_get("/pods", answer)
        watch = Watch(
            path="/pods",
            shape=Pod,
            on_list=lambda pods, _: seen.append([each.name for each in pods]),
            on_change=lambda changed: seen.append(f"+{changed.name}"),
            on_delete=lambda deleted: seen.append(f"-{deleted.name}"),
        )
        async with (
            TestServer(app) as server,
            httpx.AsyncClient(base_url=str(server.make_url("")), trust_env=False) as client,
        ):
            task = asyncio.create_task(watch.run(Api(client)))
            await finished.wait()
            task.cancel()

    asyncio.run(follow())
    assert seen == [["a", "b"], "+c\u2028", "-a", ["d"]]
    assert asked[:7] == [None, "next", "10", "13", None, None, "20"]
