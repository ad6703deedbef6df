"""Keeping the webhook's certificates in a Secret, trusted by the API server, and served.

Every replica does the same. Each write names the version that it read, so only one of them wins.
"""

import asyncio
import logging
import os
import ssl
from datetime import UTC, datetime
from typing import NoReturn

from msgspec import Struct, field

from gpuslice.files import stored
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.objects import Metadata
from gpuslice.scheduler.webhook.certificates import Pair, Pairs

log = logging.getLogger(__name__)

_KEY = "certificates.json"
_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
_LOOK_SECONDS = 10.0
_RETRY_SECONDS = 1.0
_CONFLICT = 409


class _Secret(Struct):
    metadata: Metadata
    data: dict[str, bytes] = {}


class _ClientConfig(Struct):
    bundle: bytes = field(default=b"", name="caBundle")


class _Webhook(Struct, rename="camel"):
    name: str
    client_config: _ClientConfig


class _Configuration(Struct):
    metadata: Metadata
    webhooks: list[_Webhook] = []


class CertificateKeeper:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        """`name` is that of the Secret, the Service and the MutatingWebhookConfiguration."""
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._api = api
        self._secret = f"/api/v1/namespaces/{namespace}/secrets/{name}"
        self._configuration = f"{_WEBHOOKS}/{name}"
        self._source = f"{_KEY} in the Secret {namespace}/{name}"
        self._host = f"{name}.{namespace}.svc"
        self._served: Pair | None = None

    def is_ready(self) -> bool:
        return self._served is not None

    async def run(self) -> NoReturn:
        while True:
            pause = _LOOK_SECONDS
            try:
                await self.look(datetime.now(UTC))
            except ApiError as error:
                if error.status != _CONFLICT:
                    log.warning("cannot keep the webhook's certificate: %s", error)
                if error.status == _CONFLICT or not self.is_ready():
                    pause = _RETRY_SECONDS
            except stored.NewerFormat as error:
                if not self.is_ready():
                    raise
                log.warning("%s", error)
            await asyncio.sleep(pause)

    async def look(self, now: datetime) -> None:
        # This first, so that a bundle from an older Secret cannot replace one from a newer.
        configuration = await self._api.get(self._configuration, _Configuration)
        secret = await self._api.get(self._secret, _Secret)
        before = self._read(secret)
        if (pairs := before.renewed(self._host, now)) != before:
            data = {_KEY: stored.encode(pairs).encode()}
            await self._api.patch(self._secret, {"metadata": _version(secret), "data": data})
            log.info("renewed the webhook's certificates")
        wanted = _ClientConfig(pairs.bundle())
        if stale := [e.name for e in configuration.webhooks if e.client_config != wanted]:
            webhooks = [_Webhook(name, wanted) for name in stale]
            patch = {"metadata": _version(configuration), "webhooks": webhooks}
            await self._api.patch_by_name(self._configuration, patch)
        self._serve(pairs.served(now))

    def _read(self, secret: _Secret) -> Pairs:
        if _KEY not in secret.data:
            return Pairs()
        try:
            return stored.decode(secret.data[_KEY], Pairs, self._source)
        except stored.NewerFormat:
            raise
        except stored.UnreadableRecord as error:
            log.warning("%s; it will be replaced", error)
            return Pairs()

    def _serve(self, pair: Pair) -> None:
        """Loads the pair into the TLS context through a memfd, since ssl reads only files."""
        if pair != self._served:
            with os.fdopen(os.memfd_create("webhook"), "w") as file:
                print(pair.certificate, pair.key, sep="\n", file=file, flush=True)
                self.context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            self._served = pair


def _version(read: _Secret | _Configuration) -> dict[str, str]:
    return {"resourceVersion": read.metadata.resource_version}
