"""Saved clusters of replicas, each on a card of the test's choosing."""

import json

import msgspec

from gpuslice.cluster.holdings import holding
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import FirstFit
from gpuslice.dialects.pods import pod_request
from gpuslice.kube.annotations import Assignment
from gpuslice.kube.objects import Condition, DisruptionBudget, Owner
from tests.builders import node, pod
from tests.conftest import in_process
from tests.scheduler.harness import bound
from tests.views.dumps import Dump

HOSTNAME = "kubernetes.io/hostname"


def replica(name, *containers, kind="ReplicaSet", **options):
    """It belongs to the workload that its name has before the dash."""
    made, app = pod(name, *containers, **options), name.partition("-")[0]
    made.spec.scheduler_name = options.get("schedulerName", "gpuslice-direct")
    made.metadata.labels = {"app": app}
    made.metadata.owner_references = [Owner(kind, app, True, f"uid-{app}")] if kind else []
    return made


def set_ready(made, is_ready=True):
    made.status.phase = "Running"
    made.status.conditions = [Condition("Ready", status=str(is_ready))]


def budget(app, allowed, name="keep"):
    spec = {"selector": {"matchLabels": {"app": app}}}
    fields = {"metadata": {"name": name}, "spec": spec, "status": {"disruptionsAllowed": allowed}}
    return msgspec.convert(fields, DisruptionBudget)


class Scattered(Dump):
    def __init__(self, *nodes):
        super().__init__(*nodes)
        self.others = []  # as JSON
        for name, each in self.nodes.items():
            each.metadata.labels = {HOSTNAME: name}

    def put(self, where, made, is_ready=True):
        """`where` is a node's name and its cards, as in "a01"."""
        state, uid = self.ledger.state(where[0]), made.metadata.uid
        cards = tuple(state.cards[int(at)] for at in where[1:])
        found = place([msgspec.structs.replace(state, cards=cards)], pod_request(made), FirstFit())
        made = bound(made, where[0], Assignment(uid=uid, grants=found.grants))
        set_ready(made, is_ready)
        self.pods.append(made)
        self.ledger.book(uid, holding(made))
        return made

    def run_defrag(self, folder, *flags):
        path = self.save(folder)
        saved = json.loads(path.read_text())
        path.write_text(json.dumps(saved | {"items": saved["items"] + self.others}))
        return in_process("defrag", "--cluster", path, *flags)

    def report(self, folder, *flags):
        done = self.run_defrag(folder, "-o", "json", *flags)
        found = json.loads(done.stdout)
        assert done.returncode == bool(found["shortfall"]), done.stderr
        return found

    def moves(self, folder, *flags):
        return {
            each["pod"].removeprefix("default/"): each["to"]["node"]
            + "".join(map(str, each["to"]["cards"]))
            for each in self.report(folder, *flags)["moves"]
        }


def one_move_away(*containers, **options):
    """web-0 is alone on a, and b has room for it. web-1 cannot move, and its card is full."""
    dump = Scattered(node(16000), node(16000, name="b"), node(16000, name="c"))
    dump.put("a0", replica("web-0", *(containers or [4000]), **options))
    dump.put("b0", replica("anchor", 4000, kind=None))
    kind, fixed = options.get("kind", "ReplicaSet"), {"gpuslice.io/movable": "false"}
    dump.put("c0", replica("web-1", 4000, kind=kind, annotations=fixed))
    dump.put("c0", replica("filler", 12000, kind=None))
    return dump
