"""`gpuslice scheduler`: its settings and its servers."""

import gc
import ssl
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from gpuslice.core.errors import InputError
from gpuslice.core.policies import Policy
from gpuslice.dialects.switches import Switches
from gpuslice.kube.api import Api
from gpuslice.kube.listening import Address, listening
from gpuslice.kube.monitoring import monitoring
from gpuslice.kube.transport import pooled
from gpuslice.scheduler.admission import Rules
from gpuslice.scheduler.decisions import Decisions
from gpuslice.scheduler.following import Scheduler
from gpuslice.scheduler.metrics import SchedulerMetrics
from gpuslice.scheduler.routes import extender_app, webhook_app

# More than a page of pods has, so that a list's objects are freed before a collection visits them.
_YOUNG_OBJECTS = 100_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    tls_cert: Path
    tls_key: Path
    webhook_address: Address
    extender_address: Address
    metrics_address: Address | None
    scheduler_name: str
    policy: Policy
    namespace: str
    switches: Switches


async def serve(settings: Settings) -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    tls = _tls_context(settings.tls_cert, settings.tls_key)
    async with AsyncExitStack() as cleanup:
        api = Api.connect(pooled)
        cleanup.push_async_callback(api.close)
        name = settings.scheduler_name
        scheduler = Scheduler(api, name, settings.policy, settings.namespace)
        rules = Rules(name, settings.switches, scheduler.books.quotas, scheduler.is_ready)
        decisions = Decisions()
        pace = scheduler.nominations.pace
        extender = extender_app(scheduler.extender, scheduler.is_ready, pace, decisions)
        for server in (
            listening(webhook_app(rules), settings.webhook_address, "--webhook-address", tls),
            listening(extender, settings.extender_address, "--extender-address"),
            monitoring(SchedulerMetrics(scheduler, decisions), settings.metrics_address),
        ):
            await cleanup.enter_async_context(server)
        await scheduler.run()


def _tls_context(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise InputError(
            f"{certificate} and {key} are not a readable PEM certificate and key: {error.strerror}"
        ) from error
    return context
