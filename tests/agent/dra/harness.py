"""The DRA plugin between stand-ins for the API server, kubelet and the runtime, over sockets."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import grpc
import msgspec
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuslice.agent.cards.dynamic_mig import DynamicMig
from gpuslice.agent.cards.mig_specs import MigSpecs
from gpuslice.agent.checks.settings import NodeSettings
from gpuslice.agent.container.driver_limits import DriverLimits
from gpuslice.agent.container.edits import Containers
from gpuslice.agent.container.injection import ByCdi
from gpuslice.agent.dra.plugin import DraPlugin
from gpuslice.agent.dra.proto import dra_pb2 as messages
from gpuslice.agent.grants.guard import Guard
from gpuslice.agent.grants.records import RecordStore
from gpuslice.agent.provision import Provision
from gpuslice.agent.publisher import Publisher
from gpuslice.core.model.grants import grant_for
from gpuslice.core.placing.policies import BestFit
from gpuslice.dialects import native
from gpuslice.dialects.pods import container_requests
from gpuslice.files import stored
from gpuslice.kube.annotations import ASSIGNMENT, CLAIMED, RETRY, Asked, Assignment, Claimed
from gpuslice.kube.objects import (
    Condition,
    ContainerClaim,
    ContainerStatus,
    KubeNode,
    Metadata,
    PodClaim,
)
from tests.builders import cards, container, pod
from tests.kube.servers import api_at
from tests.views.doctor.hosts import CONFIG, V2, FakeHost

CARDS = cards(8000, 8000)
PLUGIN = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
REGISTRATION = "/pluginregistration.Registration"


def _assigned(made, card):
    grants = tuple(grant_for(request, CARDS[card]) for request in container_requests(made))
    assignment = Assignment(uid=made.metadata.uid, grants=grants)
    made.metadata.annotations[ASSIGNMENT] = stored.encode(assignment)
    made.spec.node_name = "a"
    return made


def delivered(name, *containers, card=0, claim=None, **options):
    """A pod that asks with limits, as the scheduler has bound it. Its claim has its name."""
    made = pod(name, *containers, **options)
    made.spec.resource_claims = [PodClaim(native.DELIVERY_CLAIM, claim or name)]
    for each, _ in made.containers():
        if count := each.resources.limits.pop(native.GPU, None):
            each.resources.limits[native.CLAIMED_GPU] = count
            each.resources.claims = [ContainerClaim(native.DELIVERY_CLAIM, each.name)]
    return _assigned(made, card)


def using(name, *claims, containers=("main",)):
    """With no stamp. Its containers each have the next claim, or the last."""
    made = pod(name, *map(container, containers), nodeName="a")
    made.spec.resource_claims = [PodClaim(f"own-{each}", each) for each in claims]
    for at, each in enumerate(made.spec.containers):
        each.resources.claims = [ContainerClaim(f"own-{claims[min(at, len(claims) - 1)]}")]
    return made


def founder(name, containers=("main",), card=0, **mib_by_claim):
    made = using(name, *mib_by_claim, containers=containers)
    requests = tuple(
        Asked(
            claim=f"own-{claim}",
            request="gpu",
            containers=tuple(
                each.name
                for each in made.spec.containers
                if each.resources.claims[0].name == f"own-{claim}"
            ),
            memory_mib=mib,
        )
        for claim, mib in mib_by_claim.items()
    )
    stamp = Claimed(uid=made.metadata.uid, requests=requests)
    made.metadata.annotations[CLAIMED] = stored.encode(stamp)
    return _assigned(made, card)


def running(made):
    made.status.start_time = "2026-01-01T00:00:00Z"
    made.status.conditions = [Condition(type="PodReadyToStartContainers", status="True")]
    made.status.container_statuses = [
        ContainerStatus(f"containerd://{container_id(made, each.name)}", each.name)
        for each in made.spec.containers
    ]
    return made


def container_id(made, name):
    return uuid.uuid5(uuid.UUID(made.metadata.uid), name).hex * 2


def claim_uid(name):
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, name))


async def until(holds):
    async with asyncio.timeout(30):
        while not (found := holds()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    return found


class ApiServer:
    def __init__(self):
        self.serves_dra, self.gates, self.daemon_set = True, True, (200, {"metadata": {}})
        self.pods, self.claims, self.slices = {}, {}, {}
        self.calls, self.nudged, self.watchers = [], [], []
        self.patches = asyncio.Event()
        self.patches.set()

    def allocate(self, name, pods, *devices, mib=None, spec=None, **fields):
        share = {"consumedCapacity": {"memory": f"{mib}Mi"}} if mib else {}
        result = {"request": "gpu", "driver": "gpuslice.io", "pool": "a", **share, **fields}
        self.claims[name] = {
            "metadata": {"name": name, "namespace": "default", "uid": claim_uid(name)},
            "spec": spec or {},
            "status": {
                "allocation": {"devices": {"results": [{"device": e, **result} for e in devices]}},
                "reservedFor": [{"name": each.name, "uid": each.metadata.uid} for each in pods],
            },
        }

    def wipe_slices(self):
        for name in list(self.slices):
            self._tell("DELETED", self.slices.pop(name))

    def devices(self):
        return {e["name"]: e for each in self.slices.values() for e in each["spec"]["devices"]}

    async def answer(self, request):
        *_, kind, name = request.path.split("/")
        if "resource.k8s.io" in request.path and not self.serves_dra:
            status, body = 404, {}
        elif "resourceslices" in (kind, name):
            if "watch" in request.query:
                return await self._watch(request)
            status, body = await self._slices(request, name)
        elif request.method == "PATCH":
            await self.patches.wait()
            if RETRY in (await request.json())["metadata"]["annotations"]:
                self.nudged.append(name)
            status, body = 200, {}
        elif name == "nodes":
            status, body = 200, {"metadata": {}, "items": [{"metadata": {"name": "a"}}]}
        elif kind == "daemonsets":
            status, body = self.daemon_set
        else:
            known = {"pods": self.pods, "resourceclaims": self.claims}.get(
                kind, {"v1": {"kind": ""}}
            )
            status, body = 200 if name in known else 404, known.get(name, {})
        if "dryRun" not in request.query:
            self.calls.append((request.method, name if kind == "v1" else kind))
        return web.Response(status=status, body=msgspec.json.encode(body))

    async def _slices(self, request, name):
        if request.method == "GET":
            return 200, {"metadata": {}, "items": list(self.slices.values())}
        if request.method == "DELETE":
            self._tell("DELETED", self.slices.pop(name))
            return 200, {}
        body = await request.json()
        name, spec = body["metadata"]["name"], body["spec"]
        if (name in self.slices) != (request.method == "PATCH"):
            return 409 if name in self.slices else 404, {}
        if len(spec["devices"]) > 64 or not spec["pool"].get("resourceSliceCount"):
            return 422, {}
        for device in () if self.gates else spec["devices"]:
            device.pop("taints", None)
            device.pop("allowMultipleAllocations", None)
        if "dryRun" not in request.query:
            self.slices[name] = body
            self._tell("MODIFIED", body)
        return 200, body

    def _tell(self, kind, body):
        for each in self.watchers:
            each.put_nowait(json.dumps({"type": kind, "object": body}).encode() + b"\n")

    async def _watch(self, request):
        self.watchers.append(events := asyncio.Queue())
        for each in self.slices.values():  # what was written since the list
            self._tell("MODIFIED", each)
        stream = web.StreamResponse()
        await stream.prepare(request)
        while True:
            await stream.write(await events.get())


class Node:
    """The agent's parts, and what kubelet and the runtime do with them."""

    def __init__(self, folder, api, server):
        self.api, self.server = api, server
        self.state, self.kubelet, self.cdi = folder / "state", folder / "k", folder / "cdi"
        self.registry = self.kubelet / "plugins_registry"
        self.registry.mkdir(parents=True)
        self.host = FakeHost(folder / "host")
        self.configure_runtime()
        self.store, self.cards, self.alive = RecordStore(self.state), CARDS, set()
        self.injection, self.wanted, self.task = ByCdi("nvidia.com/gpu"), None, None
        self.published = False, ""

    def configure_runtime(self, cdi=True, folder=None):
        folders = json.dumps([str(folder or self.cdi)])
        settings = f"enable_cdi = {json.dumps(cdi)}\ncdi_spec_dirs = {folders}"
        self.host.write(CONFIG, f"version = 2\n[{V2}]\n{settings}\n")

    async def start(self, register=True, lingering=()):
        self.guard = guard = Guard("a", self.store, BestFit())
        guard.list_pods(self.server.pods.values())
        guard.recover(lingering)
        guard.cards = self.cards
        self.publisher = Publisher(self.api, guard)
        self.publisher.node = KubeNode(Metadata(name="a", uid="node-uid"))
        self.publisher.claims = self.published
        containers = Containers(self.state, self.kubelet, self.store, self.injection)
        mig = DynamicMig(self.state, MigSpecs([self.cdi], None), "boot")
        self.provision = Provision(guard, containers, self.publisher, mig, DriverLimits(0))
        settings = NodeSettings(
            cdi_kind=None, cdi_dirs=(self.cdi,), kubelet_dir=self.kubelet, host_root=self.host.root
        )
        self.plugin = DraPlugin(self.api, self.provision, settings, self.wanted)
        await self.plugin.recover()
        self.settle()
        before = set(self.sockets())
        self.task = asyncio.create_task(self.plugin.run())
        if self.server.serves_dra:
            await until(lambda: set(self.sockets()) - before)
        if register:
            await self.register()

    async def cancel(self):
        self.task.cancel()
        with suppress(asyncio.CancelledError):
            await self.task

    async def stop(self):
        await self.cancel()
        await self.plugin.close()
        self.published = self.publisher.claims

    def settle(self):
        self.guard.settle(self.guard.departed() - self.guard.tenants.kept_by(self.alive))
        self.plugin.wake()

    def see(self, *pods):
        for each in pods:
            self.server.pods[each.name] = each
            self.guard.see_pod(each)
            self.settle()
        return pods[0]

    def end(self, *pods):
        for each in pods:
            self.guard.forget_pod(self.server.pods.pop(each.name))
        self.settle()

    def booked(self):
        """The MiB on each card."""
        grants = [grant for each in self.guard.bookings().values() for grant in each.grants]
        return [sum(g.memory_mib for g in grants if g.uuid == card.uuid) for card in self.cards]

    def sockets(self):
        return sorted(self.registry.iterdir())

    async def call(self, method, request, reply):
        (socket,) = self.sockets()
        async with grpc.aio.insecure_channel(f"unix://{socket}") as channel:
            answer = await channel.unary_unary(method)(
                request.SerializeToString(), wait_for_ready=True, timeout=30
            )
        return reply.FromString(answer)

    async def register(self, error=""):
        info = await self.call(f"{REGISTRATION}/GetInfo", messages.Empty(), messages.PluginInfo)
        assert (info.type, info.name, info.endpoint) == ("DRAPlugin", "gpuslice.io", "")
        assert info.supported_versions == ["v1.DRAPlugin"]
        status = messages.RegistrationStatus(registered=not error, error=error)
        await self.call(f"{REGISTRATION}/NotifyRegistrationStatus", status, messages.Empty)

    async def prepare(self, name, namespace="default"):
        request = messages.Claims(
            claims=[{"namespace": namespace, "name": name, "uid": claim_uid(name)}]
        )
        reply = await self.call(f"{PLUGIN}/NodePrepareResources", request, messages.PrepareResponse)
        assert list(reply.claims) == [claim_uid(name)]
        return reply.claims[claim_uid(name)]

    async def unprepare(self, name):
        request = messages.Claims(
            claims=[{"namespace": "default", "name": name, "uid": claim_uid(name)}]
        )
        method = f"{PLUGIN}/NodeUnprepareResources"
        reply = await self.call(method, request, messages.UnprepareResponse)
        assert {uid: each.error for uid, each in reply.claims.items()} == {claim_uid(name): ""}

    def edits(self, prepared, request):
        """What the runtime adds to a container, or None where it would fail to start it."""
        assert not prepared.error
        defined = {}
        for path in self.cdi.glob("*.json"):
            spec = json.loads(path.read_text())
            defined |= {f"{spec['kind']}={e['name']}": e["containerEdits"] for e in spec["devices"]}
        (device,) = [each for each in prepared.devices if request in each.request_names]
        own, *others = device.cdi_device_ids
        if own not in defined:
            return None
        mounts = {each["containerPath"]: Path(each["hostPath"]) for each in defined[own]["mounts"]}
        if not all(path.exists() for path in mounts.values()):
            return None
        return {**defined[own], "files": mounts, "others": others}

    def inside(self, prepared, request="main"):
        """The card that a new container gets and its limit in MiB, if it can start."""
        if (edits := self.edits(prepared, request)) is None:
            return None
        (card,) = [
            each for each in self.cards if edits["others"] == [f"nvidia.com/gpu={each.uuid}"]
        ]
        (line,) = [
            line
            for line in edits["files"]["/etc/gpuslice/limits"].read_text().splitlines()
            if card.uuid in line
        ]
        return card.index, max(int(word) for word in line.split() if word.isdecimal()) >> 20


@asynccontextmanager
async def node_in(folder):
    server, app = ApiServer(), web.Application()
    app.router.add_route("*", "/{path:.*}", server.answer)
    async with TestServer(app) as http, api_at(http.make_url("")) as api:
        node = Node(folder, api, server)
        try:
            yield node
        finally:
            server.patches.set()
            await node.stop()
            node.store.remove_others(())
            for each in node.host.sockets.values():
                each.close()
