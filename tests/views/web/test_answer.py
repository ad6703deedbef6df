"""What the page is told: room, order, labels, links and remedies. No server, and no browser."""

import asyncio
import json
import random
import threading
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from gpuslice.core.model.cards import Node
from gpuslice.core.placing.policies import DEFAULT_POLICY, policy_named
from gpuslice.dialects.switches import Switches
from gpuslice.kube.objects import Taint
from gpuslice.local.machine import Machine
from gpuslice.local.queue.caps import Caps
from gpuslice.local.queue.plan import plan
from gpuslice.local.store.records import Job, Process, Run, RunRecord, Wish
from gpuslice.offline.cluster import Cluster
from gpuslice.views.overview.build import Viewer, Worked
from gpuslice.views.overview.lookup import about_manifest, about_pod
from gpuslice.views.overview.snapshot import Snapshot
from gpuslice.views.overview.sources import Origin, open_source
from gpuslice.views.web import advice
from gpuslice.views.web.answer import Order, Query, answer
from gpuslice.views.web.latest import Latest
from gpuslice.views.web.room import rooms
from tests.builders import cards, container, manifest, mig_node, node, pod
from tests.views.dumps import Dump, written

MIG = {"gpuslice.io/isolation": "mig"}


@asynccontextmanager
async def dashboard(path):
    """Gives a function that asks for a view. Every call looks at the file again."""
    async with open_source(Origin(files=[path])) as source:
        now = 0
        latest = Latest(Viewer(source, 600).work, lambda: now)
        await latest.start()

        async def ask(**query):
            nonlocal now
            now += 10
            return json.loads(await answer(latest, Query(**query)))

        yield ask
        await latest.close()


def views(dump, folder, *queries):
    async def story():
        async with dashboard(dump.save(folder)) as ask:
            return [await ask(**query) for query in queries or [{}]]

    return asyncio.run(story())


def listed(view):
    rows = view["nodes"]["rows"]
    return [f"{row['name']}/{each['card']['index']}" for row in rows for each in row["cards"]]


def cases(view):
    return {each["owner"]: each for row in view["waiting"]["rows"] for each in row["cases"]}


async def advised(ask, owner, progress="done"):
    async with asyncio.timeout(60):
        while True:
            found = cases(await ask(why=[owner]))[owner]["advice"]
            if found["progress"] == progress:
                return found
            await asyncio.sleep(0.01)


def tainted(key, effect="NoSchedule"):
    return lambda dump: dump.nodes["big"].spec.taints.append(Taint(key, effect))


def cordon(dump):
    dump.nodes["big"].spec.unschedulable = True


def fill_with_pods(dump):
    dump.nodes["big"].status.allocatable |= {"pods": "1"}
    dump.run(pod("only", 1000))


def leave_cards_unknown(dump):
    dump.pods.append(pod("stray", 1000, nodeName="big"))
    dump.pods[-1].status.phase = "Running"


def hold_for_another(dump):
    leaving = dump.run(pod("leaving", 10_000))
    dump.keep(dump.wait(pod("heir", 39_000)), [leaving], hold=True)


@pytest.mark.parametrize(
    ("fields", "change", "largest"),
    [
        ({}, None, 40_000),
        ({"unmanaged_mib": 1500}, None, 38_500),
        ({"fault": "it reported XID 79"}, None, 8000),
        ({"cordoned": True}, None, 8000),
        ({"max_tenants": 1}, lambda dump: dump.run(pod("only", 1000)), 8000),
        ({}, lambda dump: dump.run(pod("p", container(memory=1000, compute=100))), 39_000),
        ({}, lambda dump: dump.run(pod("p", container(memory=1000, compute=99))), 39_000),
        ({}, lambda dump: dump.wait(pod("next", 25_000)), 15_000),
        ({}, lambda dump: dump.ages.update(big=3600), 8000),
        ({}, hold_for_another, 8000),
        ({}, cordon, 8000),
        ({}, fill_with_pods, 8000),
        ({}, leave_cards_unknown, 8000),
        ({}, tainted("node.kubernetes.io/not-ready"), 8000),
        ({}, tainted("node.kubernetes.io/not-ready", "PreferNoSchedule"), 40_000),
    ],
)
def test_the_largest_share_is_on_a_card_that_would_give_it(tmp_path, fields, change, largest):
    dump = Dump(node(40_000, name="big", **fields), node(8000, name="small"))
    if change:
        change(dump)
    (view,) = views(dump, tmp_path)
    found = view["totals"]["largest_share"]
    assert (found["memory_mib"], found["node"]) == (largest, "small" if largest == 8000 else "big")


@pytest.mark.parametrize(("stopped", "with_room"), [(False, [1]), (True, [0, 1])])
def test_on_one_machine_a_card_that_a_run_waits_for_has_no_room(stopped, with_room):
    machine = node(40_000, 8000)
    job = Job(program="train", wish=Wish(memory_mib=40_000), process=Process(1, 1, 1), submitted=0)
    record = RunRecord(turn=1, owner="train", job=job)
    run = Run(key="key", uid=1, record=record, since=0, stopped=stopped)
    queue = plan(Machine(machine, [run], [], set(), {}), {}, Caps(), 0)
    snapshot = Snapshot("a", Cluster({"a": machine}), None, queue=queue)
    assert [each.card for each in rooms(Worked(None, snapshot))] == with_room


def test_a_taint_that_a_pod_could_tolerate_is_named_with_the_share(tmp_path):
    dump = Dump(node(40_000, name="big"))
    tainted("dedicated")(dump)
    assert views(dump, tmp_path)[0]["totals"]["largest_share"]["taints"] == ["dedicated"]


@pytest.mark.parametrize("seed", range(8))
def test_explain_places_the_largest_share_and_instance_and_nothing_larger(tmp_path, seed):
    chance = random.Random(seed)
    plain = [
        replace(each, cordoned=chance.random() < 0.2, max_tenants=chance.choice([1, 3, 32]))
        for each in cards(*chance.choices([15_000, 23_000, 46_000], k=5))
    ]
    fixed = ["3g.20gb", "2g.10gb", "1g.5gb"]
    dump = Dump(Node("a", tuple(plain)), mig_node(fixed, "dynamic", name="m"))
    for number in range(6):
        compute = {"compute": 100} if number < seed % 3 else {}
        dump.run(pod(f"p{number}", container(memory=chance.randrange(600, 14_000), **compute)))
    for number in range(seed % 4):
        dump.run(pod(f"i{number}", chance.choice([4000, 9000]), annotations=MIG))
    dump.wait(pod("ahead", chance.randrange(600, 20_000)))
    totals = views(dump, tmp_path)[0]["totals"]

    def status(mib, annotations):
        path = written(tmp_path, manifest("new", mib, annotations=annotations))
        origin, policy = Origin(files=[tmp_path / "dump.json"]), policy_named(DEFAULT_POLICY)
        return asyncio.run(about_manifest(origin, path, None, policy, Switches()))[0][0].status

    for kind, annotations in (("largest_share", {}), ("largest_instance", MIG)):
        mib = totals[kind]["memory_mib"] if totals[kind] else 0
        assert status(mib + 1, annotations) == "waiting"
        assert not mib or status(mib, annotations) == "placed"


def test_names_are_in_natural_order_which_also_breaks_ties_in_room(tmp_path):
    sizes = {"gpu-10": (9000, 5000), "gpu-1": (20_000, 7000), "gpu-2": (5000, 9000)}
    dump = Dump(*(node(*each, name=name) for name, each in sizes.items()))
    dump.nodes["gpu-1"].spec.unschedulable = True
    for number in (10, 9):
        dump.run(pod(f"job-{number}", 2500))
        dump.quota(f"team-{number}", {"limits.gpuslice.io/memory": "1Gi"})
    by_name, by_room, alone = views(dump, tmp_path, {"sort": Order.NAME}, {}, {"node": "gpu-1"})
    assert listed(by_name) == [f"gpu-{n}/{card}" for n in (1, 2, 10) for card in (0, 1)]
    assert listed(by_room) == ["gpu-2/1", "gpu-2/0", "gpu-10/1", "gpu-10/0", "gpu-1/0", "gpu-1/1"]
    assert listed(alone) == ["gpu-1/0", "gpu-1/1"]
    assert [each["namespace"] for each in by_name["teams"]["rows"]][-2:] == ["team-9", "team-10"]
    tenants = by_name["nodes"]["rows"][2]["cards"][0]["tenants"]
    assert [each["tenant"]["owner"] for each in tenants] == ["default/job-9", "default/job-10"]


def test_a_search_finds_a_nodes_labels_by_key_by_value_and_by_both(tmp_path):
    dump = Dump(*(node(8000, name=name) for name in "abc"))
    dump.nodes["a"].metadata.labels = {"example.com/rack": "1", "pool": "Spot-East"}
    dump.nodes["b"].metadata.labels = {"example.com/rack": "12", "pool": "reserved"}
    expected = {
        "example.com/rack": "ab",
        "spot": "a",
        "POOL=spot-east": "a",
        "rack=1": "a",
        "pool=res": "b",
        "rack=": "ab",
        "rack reserved l40s": "b",
        "pool=12": "",
    }
    found = views(dump, tmp_path, *({"q": words} for words in expected))
    assert ["".join(name[0] for name in listed(each)) for each in found] == [*expected.values()]
    assert found[1]["nodes"]["rows"][0]["labels"] == ["pool=Spot-East"]


def test_a_reason_links_to_the_cards_it_names_and_not_to_those_in_quoted_text(tmp_path):
    sick = node(30_000, name="sick", fault="see (decoy, card 0). Card 0 of decoy is unhealthy")
    dump = Dump(
        node(6000, 9000), node(1000, name="decoy"), sick, mig_node(["3g.20gb", "1g.5gb"], name="m")
    )
    dump.run(pod("first", 19_000, annotations=MIG))
    dump.wait(pod("share", 20_000))
    dump.wait(pod("several", container(memory=5000, gpu=3)))
    dump.wait(pod("instance", 19_000, annotations=MIG))
    dump.wait(pod("invalid", 100, annotations={"gpuslice.io/numa": "(decoy, card 0)"}))
    (view,) = views(dump, tmp_path)
    places = {
        row["first"][0]["owner"]: [(each["node"], each["card"]) for each in row["places"]]
        for row in view["waiting"]["rows"]
    }
    assert places == {
        "default/share": [("a", 1), ("sick", 0)],
        "default/several": [("a", None), ("sick", 0)],
        "default/instance": [("m", 0)],
        "default/invalid": [],
    }
    assert "default/invalid" not in cases(view)


def crowded():
    dump = Dump(node(10_000, 12_000), node(30_000, name="b", cordoned=True))
    dump.run(pod("tenant", 11_000))
    dump.wait(pod("wide", 11_500), seconds=90)
    dump.wait(pod("huge", 50_000), seconds=80)
    gang = {"gpuslice.io/gang": "g", "gpuslice.io/gang-size": "2"}
    for name in ("m0", "m1"):
        dump.wait(pod(name, 7000, annotations=gang), seconds=70)
    return dump


def test_remedies_are_explains_whichever_were_asked_for_before(tmp_path):
    path = crowded().save(tmp_path)
    origin, policy = Origin(files=[path]), policy_named(DEFAULT_POLICY)

    async def story():
        async with dashboard(path) as ask:
            assert [each["advice"] for each in cases(await ask()).values()] == [None] * 3
            for name in ("m1", "huge", "wide"):
                found = await advised(ask, f"default/{name}")
                (told,), _ = await about_pod(origin, None, name, policy, 600)
                assert [each["text"] for each in found["remedies"]] == told.changes != []
                assert found["fits_when_idle"] == told.fits_when_idle == (name != "huge")
        places = [tuple(each["places"][0].values()) for each in found["remedies"]]
        assert places == [("a", 0), ("b", 0), ("a", None)]

    asyncio.run(story())


def test_slow_remedies_hold_up_nobody_and_old_ones_say_so(tmp_path, monkeypatch):
    may_end, asked, advise = threading.Event(), [], advice.Cases.advise

    def slowly(self, owner):
        asked.append(owner)
        assert may_end.wait(60)
        return advise(self, owner)

    monkeypatch.setattr(advice.Cases, "advise", slowly)
    monkeypatch.setattr(advice, "_MOST_WAIT_SECONDS", 0.01)
    dump = crowded()

    async def story():
        async with dashboard(dump.save(tmp_path)) as ask:
            await asyncio.gather(*(advised(ask, "default/wide", "pending") for _ in range(5)))
            assert (await ask(why=["default/absent"]))["totals"]["waiting"] == 4
            may_end.set()
            before = await advised(ask, "default/wide")
            assert asked == ["default/wide"]

            may_end.clear()
            dump.run(pod("another", 2000))
            dump.save(tmp_path)
            assert (await advised(ask, "default/wide", "earlier"))["remedies"] == before["remedies"]
            may_end.set()
            assert "to 8000Mi" in (await advised(ask, "default/wide"))["remedies"][0]["text"]

    asyncio.run(story())


def test_a_bug_in_one_pods_remedies_is_logged_and_spares_the_page(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(advice.Cases, "advise", lambda _, owner: {}[owner])

    async def story():
        async with dashboard(crowded().save(tmp_path)) as ask:
            await advised(ask, "default/wide", "failed")

    asyncio.run(story())
    assert "KeyError: 'default/wide'" in caplog.text


def test_an_opened_row_stays_when_the_queue_moves_it_to_another_page(tmp_path):
    dump = Dump(node(8000))
    for number in range(7):
        dump.wait(pod(f"p{number}", 9000 + number), seconds=100 - number)
    (view,) = views(dump, tmp_path, {"why": ["default/p6"]})
    assert list(cases(view)) == [f"default/p{number}" for number in (0, 1, 2, 3, 4, 6)]
