"""The webhook's certificates through their life, with real TLS handshakes."""

import asyncio
import base64
import json
import ssl
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from gpuslice.files import stored
from gpuslice.kube.api import ApiError
from gpuslice.scheduler.webhook.certificate_keeper import CertificateKeeper

HOST = "gpuslice.ns.svc"
_NO_CHECK_TIME = 0x200000


class Cluster:
    def __init__(self):
        self.secret = {"metadata": {"resourceVersion": "0"}}
        webhooks = [{"name": "pods", "clientConfig": {}}]
        self.configuration = {"metadata": {"resourceVersion": "0"}, "webhooks": webhooks}
        self.writes = 0

    async def get(self, path, shape):
        found = msgspec.json.decode(json.dumps(self._at(path)), type=shape)
        await asyncio.sleep(0)
        return found

    async def patch(self, path, body):
        target, body = self._at(path), json.loads(msgspec.json.encode(body))
        if body["metadata"] != target["metadata"]:
            raise ApiError("conflict", 409)
        self.writes += 1
        target |= body | {"metadata": {"resourceVersion": str(self.writes)}}

    patch_by_name = patch

    def _at(self, path):
        return self.secret if "secrets" in path else self.configuration

    def store(self, text):
        self.secret["data"] = {"certificates.json": base64.b64encode(text.encode()).decode()}

    def trusted(self):
        return base64.b64decode(self.configuration["webhooks"][0]["clientConfig"]["caBundle"])

    def served_by(self, keeper):
        """The certificate that an API server is shown. Raises unless it trusts that."""
        context = ssl.create_default_context(cadata=self.trusted().decode())
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN | _NO_CHECK_TIME
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = context.wrap_bio(back, there, server_hostname=HOST)
        for side in (client, keeper.context.wrap_bio(there, back, server_side=True), client):
            try:
                side.do_handshake()
            except ssl.SSLWantReadError:
                continue
        return client.getpeercert()


def keeper_of(cluster):
    return CertificateKeeper(cluster, "ns", "gpuslice")


def test_two_replicas_are_trusted_at_every_moment_of_three_years():
    cluster, now = Cluster(), datetime.now(UTC)
    keepers, serials = [keeper_of(cluster), keeper_of(cluster)], set()

    async def race():
        return await asyncio.gather(*(each.look(now) for each in keepers), return_exceptions=True)

    assert [type(each) for each in asyncio.run(race())] == [type(None), ApiError]
    asyncio.run(keepers[1].look(now))
    for week in range(157):
        now += timedelta(weeks=1)
        before = cluster.served_by(keepers[0])
        for turn, keeper in enumerate(keepers):
            writes = cluster.writes
            asyncio.run(keeper.look(now))
            assert cluster.writes == writes or turn == 0, week
            shown = [cluster.served_by(each) for each in keepers]
            if cluster.writes != writes and turn == 0:
                assert shown[0] == before  # a new one is not served until all can know of it
        assert ssl.cert_time_to_seconds(shown[0]["notAfter"]) > now.timestamp() + 90 * 86400
        assert cluster.trusted().count(b"BEGIN") <= 2
        serials.add(shown[0]["serialNumber"])
    assert len(serials) == 5


@pytest.mark.parametrize(
    "text", ["", "{", '{"version": 1, "pairs": [{"certificate": "x", "key": "y"}]}']
)
def test_an_unusable_secret_is_replaced_and_a_lost_bundle_is_put_back(text):
    cluster, now = Cluster(), datetime.now(UTC)
    cluster.store(text)
    keeper = keeper_of(cluster)
    asyncio.run(keeper.look(now))
    before = cluster.served_by(keeper)
    cluster.configuration["webhooks"][0]["clientConfig"] = {}
    asyncio.run(keeper.look(now))
    assert cluster.served_by(keeper) == before


def test_a_newer_secret_is_refused_and_left_untouched():
    cluster = Cluster()
    cluster.store('{"version": 2}')
    with pytest.raises(stored.NewerFormat, match=r"Secret ns/gpuslice .* upgrade gpuslice"):
        asyncio.run(keeper_of(cluster).run())
    assert cluster.writes == 0
