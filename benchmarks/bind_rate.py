"""How fast a burst of GPU pods is bound, beside the stock scheduler's rate for plain pods.

Needs root. Run: .venv/bin/python -m benchmarks.bind_rate

The API server, etcd and kube-scheduler are real. The nodes are objects with no kubelet or agent.
The two sides take turns on one cluster, with the same client QPS, and gpuslice's webhook and
admission policy are installed only for its own turns. Each side is timed in two ways:

- queued: the pods exist before kube-scheduler starts. From the first Binding to the last.
- arriving: everything is running. From the first pod's creation to the last Binding, so this also
  has the API server's work to admit the pods, and for gpuslice the webhook's.

Both are measured again for pods with a volume, which go through kube-scheduler. For gpuslice, the
queue is also timed while 32 clients call its webhook as fast as they can. In all of these
gpuslice hands cards over by its device plugin.

Two more kinds are set against the stock scheduler's rate for pods with claims, for which each node
has a slice of eight devices: pods with limits whose cards come by claim, and pods that ask by
claim. A claim that a pod names is made just before the pod, by the same client. The stock side's
claims are for one device each, since it spreads them until no node has room for a larger one.
"""

import argparse
import asyncio
import json
import random
import secrets
import ssl
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import uvloop

from benchmarks.support import fleet
from benchmarks.support.fleet import Object
from benchmarks.support.verdicts import Verdicts
from testbed import tools
from testbed.cluster import ADDRESS
from testbed.host import ClusterError
from testbed.lone_scheduler import WEBHOOK_URL, LoneScheduler

_PODS = "/api/v1/namespaces/default/pods"
_CREATORS = 16
_PATIENCE_SECONDS = 180
_FLOODERS = 32
_LEASE_SECONDS = 10  # or the next scheduler would lead before its kube-scheduler starts
_DRA = "/apis/resource.k8s.io/v1"
_STOCK_DRIVER = "device.example.com"
_VOLUME, _FLOOD, _DELIVERY, _ASKING = "volume", "flood", "delivery", "asking"
_WITH_CLAIMS = {_DELIVERY: ", delivered by claim", _ASKING: ", asking by claim"}
_LABELS = {
    "ordinary": "",
    _VOLUME: ", with a volume",
    _FLOOD: ", in a flood of webhook calls",
    **_WITH_CLAIMS,
}
_WAYS = ("queued", "arriving")
TARGETS = {"queued": 0.8, "arriving": 0.6} | {
    way + label: 0.8 for way in _WAYS for label in _WITH_CLAIMS.values()
}
_STOCK, _OURS = "stock", "gpuslice"
_DAEMONS = {_STOCK: "kube-scheduler", _OURS: "gpuslice-kube-scheduler"}
_MEASURED = ("etcd", "kube-apiserver", *_DAEMONS.values(), "gpuslice-scheduler")


@dataclass
class Burst:
    pods_a_second: float
    cpu_ms_a_pod: dict[str, float]


def _name(number: int) -> str:
    return f"pod-{number:05}"


def burst_of(count: int, with_cards: bool, with_volume: bool) -> list[Object]:
    """Four in five are shares, and the rest take 1 to 8 whole cards."""
    chance = random.Random(1)
    pods = []
    for number in range(count):
        limits = {"gpuslice.io/gpu": str(chance.choice([1, 1, 1, 1, 2, 2, 4, 8]))}
        if chance.random() < 0.8:
            limits = {
                "gpuslice.io/memory": f"{chance.choice([2, 4, 6, 8, 12, 16, 20, 32])}Gi",
                "gpuslice.io/compute": str(chance.choice([0, 10, 25, 50])),
            }
        cpu_milli = chance.choice([500, 1000, 2000, 4000, 8000])
        pods.append(fleet.pod(_name(number), limits if with_cards else {}, cpu_milli))
        pods[-1]["spec"] |= fleet.WITH_VOLUME if with_volume else {}
    return pods


class Bench:
    def __init__(self, deployment: LoneScheduler, http: aiohttp.ClientSession, nodes: int) -> None:
        self._deployment = deployment
        self._cluster = deployment.cluster
        self._http = http
        self._nodes = nodes
        # These two are of the current burst, by pod.
        self._limits: dict[str, Object] = {}
        self._claims: dict[str, Object] = {}

    async def add_nodes(self) -> None:
        async def add(number: int) -> None:
            made = await self._call("POST", "/api/v1/nodes", json=fleet.node(number, claims=True))
            # A new Node is tainted as not ready, until a controller that does not run here looks.
            path = f"/api/v1/nodes/{fleet.node_name(number)}"
            await self._call("PUT", path, json={**made, "spec": {}})
            leases = "/apis/coordination.k8s.io/v1/namespaces/gpuslice/leases"
            await self._call("POST", leases, json=fleet.lease(number))
            devices = fleet.slice_of(number, _STOCK_DRIVER)
            await self._call("POST", f"{_DRA}/resourceslices", json=devices)

        await _side_by_side(add, range(self._nodes))
        for driver in (_STOCK_DRIVER, "gpuslice.io"):
            await self._call("POST", f"{_DRA}/deviceclasses", json=fleet.class_of(driver))
        for path, made in fleet.volume().items():
            await self._call("POST", path, json=made)

    async def turn(self, side: str, count: int, kinds: list[str]) -> dict[str, Burst]:
        bursts: dict[str, Burst] = {}
        for kind in kinds:
            label = _LABELS[kind]
            if side == _STOCK and kind == _ASKING and _DELIVERY in kinds:  # the same burst
                bursts |= {way + label: bursts[way + _LABELS[_DELIVERY]] for way in _WAYS}
                continue
            if side == _OURS:
                delivery = "claim" if kind == _DELIVERY else "device-plugin"
                self._deployment.start(f"--delivery={delivery}", follows_lease=True)
            pods = burst_of(count, side == _OURS or kind in _WITH_CLAIMS, kind == _VOLUME)
            self._limits = {
                pod["metadata"]["name"]: pod["spec"]["containers"][0]["resources"]["limits"]
                for pod in pods
            }
            self._claims = {}
            if kind == _ASKING or (kind == _DELIVERY and side == _STOCK):
                driver = "gpuslice.io" if side == _OURS else _STOCK_DRIVER
                claims = (fleet.claim_for(pod, driver, side == _OURS) for pod in pods)
                self._claims = {claim["metadata"]["name"]: claim for claim in claims}
            await self._create(pods)
            self._deployment.start_kube_scheduler(_DAEMONS[side], with_extender=side == _OURS)
            async with self._flood(pods[0], _FLOODERS * (kind == _FLOOD and side == _OURS)):
                await self._first_binding()
                bursts[f"queued{label}"] = await self._timed(count, [])
            await self._check_and_clear(side, count)
            if kind != _FLOOD:
                bursts[f"arriving{label}"] = await self._timed(count, pods)
                await self._check_and_clear(side, count)
            self._cluster.daemon(_DAEMONS[side]).stop()
            if side == _OURS:
                self._deployment.stop()
                await asyncio.sleep(_LEASE_SECONDS)
        return bursts

    @asynccontextmanager
    async def _flood(self, pod: Object, clients: int) -> AsyncIterator[None]:
        review = json.dumps({"request": {"uid": "flood", "object": pod}})
        tls = ssl.create_default_context(cafile=self._deployment.certificate)

        async def call() -> None:
            while True:
                async with http.post(WEBHOOK_URL, data=review) as reply:
                    await reply.read()

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls)) as http:
            calling = [asyncio.create_task(call()) for _ in range(clients)]
            yield
            for task in calling:
                if not task.cancel():
                    task.result()

    async def _timed(self, count: int, to_create: list[Object]) -> Burst:
        cpu_before, start = self._cpu_seconds(), time.perf_counter()
        await self._create(to_create)
        # A list costs the API server as much as several Bindings, so wait for the last pod first.
        last = f"{_PODS}/{_name(count - 1)}"
        while (
            "nodeName" not in (await self._call("GET", last))["spec"]
            or (await self._call("GET", f"{_PODS}?fieldSelector=spec.nodeName=&limit=1"))["items"]
        ):
            if time.perf_counter() - start > _PATIENCE_SECONDS:
                left = (await self._call("GET", f"{_PODS}?fieldSelector=spec.nodeName="))["items"]
                raise ClusterError(
                    f"{len(left)} pods are not bound after {_PATIENCE_SECONDS} s, such as "
                    f"{left[0]['metadata']['name']}: {left[0]['status']}"
                )
            await asyncio.sleep(0.1)
        seconds = time.perf_counter() - start
        used = {name: cpu - cpu_before[name] for name, cpu in self._cpu_seconds().items()}
        return Burst(count / seconds, {name: cpu * 1000 / count for name, cpu in used.items()})

    async def _first_binding(self) -> None:
        query = {"watch": "true", "fieldSelector": "spec.nodeName!="}
        async with self._http.get(_PODS, params=query) as reply:
            await reply.content.readany()

    async def _create(self, pods: list[Object]) -> None:
        # A watch may miss part of a delete in etcd, and pods would then join the old pods' claims.
        burst = secrets.token_hex(4)

        async def create(pod: Object) -> None:
            if claim := self._claims.get(pod["metadata"]["name"]):
                name = claim["metadata"]["name"] = f"{pod['metadata']['name']}-{burst}"
                pod["spec"]["resourceClaims"][0]["resourceClaimName"] = name
                await self._call("POST", f"{_DRA}/namespaces/default/resourceclaims", json=claim)
            async with self._http.post(_PODS, json=pod) as reply:
                body = await reply.read()
                if not reply.ok:
                    raise ClusterError(f"cannot create a pod: {body.decode()}")

        await _side_by_side(create, pods)

    async def _check_and_clear(self, side: str, count: int) -> None:
        pods = (await self._call("GET", _PODS))["items"]
        if sum(bool(pod["spec"].get("nodeName")) for pod in pods) != count:
            raise ClusterError(f"{side} has not bound all {count} pods")
        if side == _OURS and (cards := fleet.oversold(pods, self._nodes, self._limits)):
            raise ClusterError(f"{len(cards)} cards are oversold, such as {cards[0]}")
        # Straight from etcd, which is many times as fast. The watches see it all the same.
        self._cluster.forget("pods")
        self._cluster.forget("resourceclaims")
        while (await self._call("GET", f"{_PODS}?limit=1"))["items"]:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await self._quiet()

    async def _quiet(self) -> None:
        """Events are written late, and must not be charged to the next burst."""
        for _ in range(60):
            before = sum(self._cpu_seconds().values())
            await asyncio.sleep(0.5)
            if sum(self._cpu_seconds().values()) - before < 0.1:
                return

    def _cpu_seconds(self) -> dict[str, float]:
        daemons = map(self._cluster.daemon, _MEASURED)
        return {each.name: each.cpu_seconds() for each in daemons if each.pid()}

    async def _call(self, method: str, path: str, **options: Any) -> Object:
        async with self._http.request(method, path, **options) as reply:
            body: Object = await reply.json()
            if not reply.ok:
                raise ClusterError(f"{method} {path}: {body.get('message')}")
            return body


async def _side_by_side(work: Callable[[Any], Awaitable[None]], items: Iterable[Any]) -> None:
    left = iter(items)

    async def worker() -> None:
        for item in left:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(_CREATORS)))


async def measure(
    deployment: LoneScheduler, nodes: int, pods: int, rounds: int, kinds: list[str]
) -> int:
    cluster = deployment.cluster
    tls = ssl.create_default_context(cafile=cluster.folder / "certs/apiserver.crt")
    bursts: dict[str, dict[str, list[Burst]]] = defaultdict(lambda: defaultdict(list))
    async with aiohttp.ClientSession(
        f"https://{ADDRESS}",
        headers={"Authorization": f"Bearer {cluster.admin_token()}", "Accept-Encoding": "identity"},
        connector=aiohttp.TCPConnector(ssl=tls),
    ) as http:
        bench = Bench(deployment, http, nodes)
        await bench.add_nodes()
        for number in range(rounds):
            for side in (_STOCK, _OURS) if number % 2 == 0 else (_OURS, _STOCK):
                print(f"round {number + 1} of {rounds}: {side}", file=sys.stderr)
                for way, burst in (await bench.turn(side, pods, kinds)).items():
                    bursts[way][side].append(burst)
    print(f"{pods} pods on {nodes} nodes. No card was oversold.")
    verdicts = Verdicts()
    for way, sides in bursts.items():
        _report(way, sides, verdicts)
        plain = bursts.get(way.partition(",")[0], {}).get(_STOCK)
        if plain and way.endswith(tuple(_WITH_CLAIMS.values())):
            print(f"  {_rate(sides[_OURS]) / _rate(plain):.2f}x the stock rate for plain pods")
    return verdicts.missed


def _rate(bursts: list[Burst]) -> float:
    return statistics.harmonic_mean([burst.pods_a_second for burst in bursts])


def _report(way: str, sides: dict[str, list[Burst]], verdicts: Verdicts) -> None:
    rates = {side: [burst.pods_a_second for burst in each] for side, each in sides.items()}
    mean = {side: _rate(each) for side, each in sides.items()}
    ratio = mean[_OURS] / mean[_STOCK]
    verdict = (
        f"; {verdicts.of(ratio >= TARGETS[way], f'{TARGETS[way]}x')}" if way in TARGETS else ""
    )
    print(f"{way}: {ratio:.2f}x the stock rate{verdict}")
    for side, each in sides.items():
        cpu = ", ".join(
            f"{name} {statistics.mean(burst.cpu_ms_a_pod[name] for burst in each):.1f}"
            for name in each[0].cpu_ms_a_pod
        )
        rounds = ", ".join(f"{rate:.0f}" for rate in rates[side])
        print(f"  {side:<8} {mean[side]:4.0f} pods/s ({rounds}); CPU ms a pod: {cpu}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--kinds", nargs="+", choices=_LABELS, default=list(_LABELS))
    asked = parser.parse_args()
    if reason := tools.missing():
        sys.exit(reason)
    deployment = LoneScheduler("bind-rate")
    cluster = deployment.cluster
    try:
        deployment.up()
        cluster.daemon("kube-scheduler").stop()
        cluster.enter_network()
        measuring = measure(deployment, asked.nodes, asked.pods, asked.rounds, asked.kinds)
        sys.exit(uvloop.run(measuring) > 0)
    except ClusterError as error:
        sys.exit(str(error))
    finally:
        cluster.down()


if __name__ == "__main__":
    main()
