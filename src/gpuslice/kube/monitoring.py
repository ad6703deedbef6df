"""What both services show to Prometheus and to kubelet's probes."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol

from aiohttp import web
from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from gpuslice.kube.listening import Address, listening

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"

# Each series' label values and its value. One whose value is unknown is left out.
Rows = Iterable[tuple[Sequence[str], float | None]]


class Monitored(Protocol):
    def is_ready(self) -> bool: ...

    def collect(self) -> Iterable[Metric]:
        """Runs on the event loop, so it sees one moment. It must wait for nothing."""


def gauge(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(GaugeMetricFamily(name, meaning, labels=labels), rows)


def counter(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    return _filled(CounterMetricFamily(name, meaning, labels=labels), rows)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, rows: Rows) -> Metric:
    for labels, value in rows:
        if value is not None:
            family.add_metric(labels, value)
    return family


def monitoring(service: Monitored, address: Address | None) -> AbstractAsyncContextManager[None]:
    if address is None:
        return nullcontext()
    return listening(monitoring_app(service), address, "--metrics-address")


def monitoring_app(service: Monitored) -> web.Application:
    async def metrics(_: web.Request) -> web.Response:
        # Writing the text takes longer than collecting, and needs no live state.
        body = await asyncio.to_thread(generate_latest, _Snapshot(service.collect()))
        return web.Response(body=body, headers={"Content-Type": _TEXT_FORMAT})

    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        if service.is_ready():
            return web.Response(text="ok\n")
        return web.Response(status=503, text="starting\n")

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", healthy), web.get("/readyz", ready)]
    )
    return app


class _Snapshot:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = [family for family in families if family.samples]

    def collect(self) -> Iterable[Metric]:
        return [*self._families, *ProcessCollector(registry=None).collect()]
