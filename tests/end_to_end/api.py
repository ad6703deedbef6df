"""The tests' view of the cluster: an API client, and an audit of the containers that run."""

import json
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx2 as httpx
import yaml

from gpuslice.hardware.saved.smi import made_up_uuid
from testbed.deployment import CARDS
from testbed.host import start_of, wait_for
from testbed.layouts import SHARING, TOPOLOGY
from tests.builders import manifest
from tests.end_to_end.claims import CLAIMS, TEMPLATES

ASSIGNMENT = "gpuslice.io/assignment"
NODES = "/api/v1/nodes"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/gpuslice/leases"
PODS = "/api/v1/namespaces/default/pods"


def _mib(text):
    return int(text.removesuffix("Mi"))


def card_table(nodes):
    """From the file, and not from anything that gpuslice has published."""
    return {
        made_up_uuid(node["name"], at): (
            node["name"],
            _mib(card["memory"]) - _mib(card["reserved"]),
        )
        for node in yaml.safe_load(CARDS.read_text())["nodes"]
        for at, card in enumerate(node["cards"])
        if node["name"] in nodes
    }


CARD_TABLE = card_table(SHARING)
_BOOKABLE = {uuid: mib for uuid, (_, mib) in card_table(SHARING | TOPOLOGY).items()}


@contextmanager
def connected(deployment, name, *flags):
    cluster = deployment.cluster
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "api")
        cluster.start(name, [cluster.kubectl_script, *flags, "proxy", f"--unix-socket={socket}"])
        try:
            wait_for(socket.exists, "kubectl proxy")
            yield Kube(deployment, socket)
        finally:
            cluster.daemon(name).stop()


def viewer_kubeconfig(cluster, name):
    """Of a new service account that has only the chart's roles for looking."""
    config, subject = cluster.folder / f"{name}.kubeconfig", f"--serviceaccount=default:{name}"
    cluster.kubectl("create", "serviceaccount", name)
    cluster.kubectl("create", "clusterrolebinding", name, "--clusterrole=gpuslice-viewer", subject)
    cluster.kubectl("create", "rolebinding", name, "-n=gpuslice", "--role=gpuslice-viewer", subject)
    cluster.write_kubeconfig(config, cluster.kubectl("create", "token", name).strip())
    return config


class Kube:
    def __init__(self, deployment, socket):
        self.deployment = deployment
        self.cluster = deployment.cluster
        transport = httpx.HTTPTransport(uds=str(socket))
        self.http = httpx.Client(transport=transport, base_url="http://localhost", timeout=30)
        self.http.headers["Accept-Encoding"] = "identity"  # or every long list is compressed

    def get(self, path, **params):
        return self.http.get(path, params=params).raise_for_status().json()

    def try_create(self, manifest):
        spec = manifest["spec"].get("template", manifest)["spec"]
        spec.setdefault("terminationGracePeriodSeconds", 5)
        spec.update(automountServiceAccountToken=False, dnsPolicy="Default")
        path = PODS if manifest["kind"] == "Pod" else "/apis/apps/v1/namespaces/default/deployments"
        return self.http.post(path, json=manifest)

    def create(self, *manifests):
        for each in manifests:

            def answered(each=each):
                """As a controller would: a dead replica stays among the endpoints for a while."""
                reply = self.try_create(each)
                return "failed calling webhook" not in reply.text and reply

            reply = wait_for(answered, "the webhook")
            assert reply.status_code == 201, reply.text

    def bind(self, name, node, annotations=None):
        """What another scheduler would do."""
        metadata = {"name": name, "annotations": annotations or {}}
        body = {"metadata": metadata, "target": {"kind": "Node", "name": node}}
        return self.http.post(f"{PODS}/{name}/binding", json=body)

    def send(self, node, name, *containers, **spec):
        """Makes a pod and binds it, with no assignment."""
        self.create(manifest(name, *containers, schedulerName="other", **spec))
        self.bind(name, node).raise_for_status()

    def patch(self, path, body, **options):
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.http.patch(path, json=body, headers=headers, **options)

    def annotate(self, name, text, subresource=""):
        body = {"metadata": {"annotations": {ASSIGNMENT: text}}}
        return self.patch(f"{PODS}/{name}{subresource}", body)

    def label_namespace(self, labels):
        body = {"metadata": {"labels": labels}}
        self.patch("/api/v1/namespaces/default", body).raise_for_status()

    def delete(self, name, force=False):
        params = {"gracePeriodSeconds": 0} if force else {}
        self.http.delete(f"{PODS}/{name}", params=params).raise_for_status()

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.get(PODS)["items"]}

    def pod(self, name):
        return self.get(f"{PODS}/{name}")

    def phases(self):
        return {name: pod["status"]["phase"] for name, pod in self.pods().items()}

    def assignment(self, name):
        text = self.pod(name)["metadata"].get("annotations", {}).get(ASSIGNMENT)
        return text and json.loads(text)

    def inventory(self, node):
        annotations = self.get(f"/api/v1/nodes/{node}")["metadata"]["annotations"]
        return json.loads(annotations["gpuslice.io/inventory"])

    def report(self, name, container="main"):
        """What the probe saw from inside, once it has started."""

        def read():
            reply = self.http.get(f"{PODS}/{name}/log", params={"container": container})
            return reply.status_code == 200 and reply.text.endswith("\n") and reply.text

        text = wait_for(read, f"{name}/{container} to start")
        assert text.startswith("{"), text
        assert "error" not in text
        return json.loads(text)

    def limits_seen(self, name, container="main"):
        return [card["total_mib"] for card in self.report(name, container)["cards"]]

    def event(self, name, words):
        def find():
            uid = self.pod(name)["metadata"]["uid"]
            events = self.get("/api/v1/events", fieldSelector=f"involvedObject.uid={uid}")["items"]
            return next((e["message"] for e in events if words in e.get("message", "")), None)

        return wait_for(find, f"an event on {name} with {words!r}")

    def clear(self):
        self.http.delete("/apis/apps/v1/namespaces/default/deployments").raise_for_status()

        def empty():
            self.http.delete(PODS, params={"gracePeriodSeconds": 1}).raise_for_status()
            return (
                not self.pods()
                and not self.get("/apis/apps/v1/namespaces/default/replicasets")["items"]
            )

        wait_for(empty, "the pods to go", 180)
        for path in (CLAIMS, TEMPLATES):
            self.http.delete(path).raise_for_status()
        wait_for(lambda: not self.get(CLAIMS)["items"], "the claims to go")
        for node in self.deployment.layout:
            wait_for(lambda node=node: "lingering" not in self.inventory(node), "processes to end")


def _lasting(pid, report):
    """A probe that was resized between the two looks may have had nothing at some moment."""
    try:
        if json.loads(Path(f"/proc/{pid}/root/tmp/report.json").read_text()) == report:
            return report
    except OSError:
        return None  # it has ended
    return {**report, "cards": [{**card, "total_mib": 0} for card in report["cards"]]}


class Audit(threading.Thread):
    """Adds up, many times a second, the card sizes that the running probes saw from inside."""

    def __init__(self, cluster):
        super().__init__(daemon=True)
        self._cluster = cluster
        self._finished = threading.Event()
        self.oversold = []
        self.most_seen = 0

    def running(self):
        """By pid. Each was alive both before and after the others were read, so all at once."""
        reports = {}
        for pid in self._cluster.pids():
            try:
                if start_of(pid, "comm") == b"probe\n":
                    reports[pid] = json.loads(Path(f"/proc/{pid}/root/tmp/report.json").read_text())
            except (OSError, ValueError):
                continue
        return {pid: now for pid, each in reports.items() if (now := _lasting(pid, each))}

    def given(self, reports):
        given = Counter()
        for report in reports:
            for card in report["cards"]:
                given[card["uuid"]] += card["total_mib"]
        return given

    def run(self):
        while not self._finished.wait(0.1):
            self._sample()

    def _sample(self):
        try:
            reports = list(self.running().values())
        except OSError:
            return  # a process ended under the second look
        self.most_seen = max(self.most_seen, len(reports))
        self.oversold += [r for r in reports if any("error" in card for card in r["cards"])]
        sizes = {card["uuid"]: card["total_mib"] for report in reports for card in report["cards"]}
        for uuid, mib in self.given(reports).items():
            # What is not a card is a MIG instance, which has one tenant.
            if mib > _BOOKABLE.get(uuid, sizes[uuid]):
                self.oversold.append((uuid, mib, reports))

    def finish(self):
        assert self.is_alive(), "the audit has crashed"
        self._finished.set()
        self.join()
        self._sample()
        assert not self.oversold, self.oversold[0]
