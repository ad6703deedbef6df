"""How long `gpuslice scheduler` takes to be ready on a large cluster, and how much memory.

Run: .venv/bin/python -m benchmarks.scheduler_start

The scheduler is the real process. The API server is a stand-in on loopback, without TLS, which
serves lists made beforehand and renews each agent's Lease every 5 s. The clock runs from the
process's start, so it includes fetching the lists. Then all watches are ended, which brings the
same new lists as the scheduler's ten-minute timer, while pods are placed one after another.
"""

import argparse
import asyncio
import itertools
import json
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgspec
import uvloop
from aiohttp import web

from benchmarks.support import fleet, running_fleet
from benchmarks.support.fleet import Object
from benchmarks.support.verdicts import Verdicts
from testbed.host import resident_kib, run

TARGET_SECONDS = 15
TARGET_MB = 500
_PAGE_SIZE = 500
_RENEW_SECONDS = 5
_CHANGED_ONE_IN = 10
_KINDS = {"nodes", "pods", "leases", "resourcequotas"}


def paged(objects: Iterable[Object]) -> list[bytes]:
    """Each page's items, without the brackets."""
    left = iter(objects)
    pages = iter(lambda: list(itertools.islice(left, _PAGE_SIZE)), [])
    return [msgspec.json.encode(page)[1:-1] for page in pages] or [b""]


class StandIn:
    def __init__(self, nodes: int, pods: int) -> None:
        self.nodes = nodes
        self.lists = {
            "nodes": paged(map(running_fleet.node, range(nodes))),
            "pods": paged(running_fleet.pod(number, nodes, 1) for number in range(pods)),
            "leases": paged(map(fleet.lease, range(nodes))),
            "resourcequotas": paged([]),
        }
        self.watches = Counter[str]()
        self.bindings: dict[str, Object] = {}
        self._expired = asyncio.Event()

    def app(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/{group:.*}/{kind}", self._get)
        app.router.add_post("/api/v1/namespaces/default/pods/{name}/binding", self._bind)
        return app

    def change_some_pods(self) -> None:
        old, new = b'"resourceVersion":"1"', b'"resourceVersion":"2"'
        pages = self.lists["pods"]
        pages[:] = [page.replace(old, new, _PAGE_SIZE // _CHANGED_ONE_IN) for page in pages]

    def expire_watches(self) -> None:
        self._expired.set()
        self._expired = asyncio.Event()

    def body(self, kind: str, at: int) -> bytes:
        more = at + 1 < len(self.lists[kind])
        metadata = json.dumps({"resourceVersion": "1", "continue": str(at + 1) if more else ""})
        return b'{"metadata":%s,"items":[%s]}' % (metadata.encode(), self.lists[kind][at])

    async def _get(self, request: web.Request) -> web.StreamResponse:
        kind = request.match_info["kind"]
        if request.match_info["group"] == "apis":  # no system's PodGroups are installed
            return web.Response(status=404)
        if "watch" not in request.query:
            return web.Response(body=self.body(kind, int(request.query.get("continue", 0))))
        self.watches[kind] += 1
        reply, expired = web.StreamResponse(), self._expired
        await reply.prepare(request)
        turns = itertools.cycle(range(self.nodes))
        with suppress(ConnectionError):
            while not expired.is_set():
                await asyncio.sleep(0.05)
                due = self.nodes // (20 * _RENEW_SECONDS) if kind == "leases" else 0
                renewed = map(fleet.lease, itertools.islice(turns, due))
                events = [{"type": "MODIFIED", "object": each} for each in renewed]
                await reply.write(msgspec.json.Encoder().encode_lines(events))
            await reply.write(b'{"type":"ERROR","object":{"code":410,"message":"too old"}}\n')
        return reply

    async def _bind(self, request: web.Request) -> web.Response:
        self.bindings[request.match_info["name"]] = await request.json()
        return web.Response(status=201)


class Client:
    """Does kube-scheduler's part, offering every node."""

    def __init__(self, http: aiohttp.ClientSession, api: StandIn) -> None:
        self.placed: list[Object] = []
        self._http = http
        self._api = api
        self._names = msgspec.Raw(json.dumps([fleet.node_name(n) for n in range(api.nodes)]))

    async def is_ready(self) -> bool:
        with suppress(aiohttp.ClientConnectionError):
            async with self._http.get("/readyz") as reply:
                return reply.ok
        return False

    async def place(self) -> float:
        """The seconds that `filter` took."""
        name = f"new-{len(self.placed)}"
        pod = fleet.pod(name, {"gpuslice.io/gpu": "1", "gpuslice.io/memory": "20Gi"})
        pod["metadata"]["uid"] = name
        start = time.perf_counter()
        (node,) = (await self._post("/filter", {"Pod": pod, "NodeNames": self._names}))["NodeNames"]
        seconds = time.perf_counter() - start
        await self._post("/bind", {"PodUID": name, "Node": node})
        pod["spec"]["nodeName"] = node
        pod["metadata"] |= self._api.bindings[name]["metadata"]
        self.placed.append(pod)
        self._api.lists["pods"][-1] += b"," + msgspec.json.encode(pod)
        return seconds

    async def refuse(self) -> float:
        """The same for a pod that fits nowhere."""
        pod = fleet.pod("too-large", {"gpuslice.io/gpu": "1", "gpuslice.io/memory": "200Gi"})
        pod["metadata"]["uid"] = "too-large"
        start = time.perf_counter()
        if (await self._post("/filter", {"Pod": pod, "NodeNames": self._names}))["NodeNames"]:
            raise RuntimeError("a pod larger than any card was given a node")
        return time.perf_counter() - start

    async def _post(self, path: str, body: Object) -> Object:
        async with self._http.post(path, data=msgspec.json.encode(body)) as reply:
            answer: Object = await reply.json()
            return answer


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


async def _start(folder: Path, api_port: int, port: int) -> asyncio.subprocess.Process:
    config = {
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{api_port}"}}],
        "users": [{"name": "u", "user": {"token": "none"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    with (folder / "log").open("w") as log:
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "gpuslice", "scheduler"),
            *("--tls-cert", folder / "crt", "--tls-key", folder / "key"),
            *("--webhook-address", f"127.0.0.1:{_free_port()}"),
            *("--extender-address", f"127.0.0.1:{port}"),
            env={"KUBECONFIG": str(folder / "kubeconfig")},
            stderr=log,
        )


def _log_of(folder: Path) -> str:
    return (folder / "log").read_text()[-3000:]


async def measure(api: StandIn, folder: Path, baseline: float, verdicts: Verdicts) -> list[Object]:
    """Returns the pods that were placed."""
    runner, api_port, port = web.AppRunner(api.app(), access_log=None), _free_port(), _free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", api_port).start()
    start = time.perf_counter()
    process = await _start(folder, api_port, port)
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http, asyncio.timeout(150):
            client = Client(http, api)
            while not await client.is_ready():
                if process.returncode is not None:
                    raise RuntimeError(f"the scheduler has ended: {_log_of(folder)}")
                await asyncio.sleep(0.05)
            ready = time.perf_counter() - start
            print(
                f"ready after {ready:.1f} s, {ready / baseline:.1f}x json.loads of the lists "
                f"({baseline:.1f} s); {verdicts.of(ready <= TARGET_SECONDS, f'{TARGET_SECONDS} s')}"
            )
            for what, call in (("placement", client.place), ("refusal", client.refuse)):
                first = await call()
                later = statistics.median([await call() for _ in range(20)])
                print(f"the first {what} took {first * 1e3:.0f} ms, later {later * 1e3:.1f} ms")

            api.change_some_pods()
            api.expire_watches()
            start, during = time.perf_counter(), []
            while any(api.watches[kind] < 2 for kind in _KINDS):
                during.append(await client.place())
                await asyncio.sleep(0.02)
            print(
                f"listing again, with one pod in {_CHANGED_ONE_IN} changed, took "
                f"{time.perf_counter() - start:.1f} s; {len(during)} filter calls meanwhile took "
                f"{statistics.median(during) * 1e3:.0f} ms, and at worst {max(during) * 1e3:.0f} ms"
            )
            peak = resident_kib(process.pid, peak=True) * 1024 / 1e6
            print(f"peak memory {peak:.0f} MB; {verdicts.of(peak < TARGET_MB, f'{TARGET_MB} MB')}")
            return client.placed
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        api.expire_watches()
        await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--pods", type=int, default=50_000)
    asked = parser.parse_args()
    api = StandIn(asked.nodes, asked.pods)
    sizes = {kind: sum(map(len, pages)) for kind, pages in api.lists.items()}
    print(
        f"{asked.nodes} nodes of {sizes['nodes'] / asked.nodes / 1e3:.1f} kB and {asked.pods} GPU "
        f"pods of {sizes['pods'] / asked.pods / 1e3:.1f} kB: {sum(sizes.values()) / 1e6:.0f} MB"
    )
    start = time.perf_counter()
    for kind, pages in api.lists.items():
        for at in range(len(pages)):
            json.loads(api.body(kind, at))
    baseline = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=gpuslice"),
            *("-keyout", folder / "key", "-out", folder / "crt"),
        )
        placed = uvloop.run(measure(api, folder, baseline, verdicts := Verdicts()))
    bodies = (api.body("pods", at) for at in range(len(api.lists["pods"])))
    pods = (pod for body in bodies for pod in msgspec.json.decode(body)["items"])
    if cards := fleet.oversold(pods, asked.nodes):
        sys.exit(f"{len(cards)} cards are oversold, such as {cards[0]}")
    print(f"no card is oversold by the {len(placed)} new pods")
    sys.exit(verdicts.missed > 0)


if __name__ == "__main__":
    main()
