import asyncio
import threading

import pytest
from msgspec.structs import replace

from gpuslice.agent.cards.dynamic_mig import DynamicMig
from gpuslice.agent.cards.health import Check, Health
from gpuslice.agent.cards.inventory import CardInventory, CardSettings
from gpuslice.agent.cards.mig_specs import MigSpecs
from gpuslice.core.model.cards import Node
from gpuslice.core.model.errors import InputError
from gpuslice.hardware.driver import nvml
from gpuslice.kube.annotations import CORDONED_CARDS
from gpuslice.kube.card_lists import with_cordon
from tests.agent.test_guard import Agent, on_card_0
from tests.builders import cards, kube_node, node, pod
from tests.core.desk import Desk
from tests.scheduler.harness import bound

FIRST, SECOND = CARDS = cards(8000, 8000)


def faults(health, now, present=CARDS, **found):
    check = Check(
        **{"cards": list(present), "failures": {}, "xids": [], "needing_reset": [], **found}
    )
    return [card.fault for card in health.review(check, now)]


def test_nvidia_plugin_234_a_card_comes_back_once_its_xids_have_stopped_for_long_enough():
    health, out = Health(60), ["it reported XID 48", None]
    assert faults(health, 0, xids=[(FIRST.uuid, 48), (SECOND.uuid, 31)]) == out
    assert faults(health, 50, xids=[(FIRST.uuid, 48)]) == faults(health, 109) == out
    assert faults(health, 110) == [None, None]
    assert [(each.reason, each.type) for each in health.news] == [
        ("GpuUnhealthy", "Warning"),
        ("GpuRecovered", "Normal"),
    ]


def test_a_restart_of_the_agent_starts_the_wait_again():
    health = Health(60)
    health.recover([replace(FIRST, fault="it reported XID 48"), SECOND], 1000)
    assert (faults(health, 1059), health.news) == (["it reported XID 48", None], [])
    assert faults(health, 1060) == [None, None]


def test_a_lost_card_is_listed_until_another_has_its_index_and_waits_when_it_is_back():
    health = Health(60)
    faults(health, 0)
    assert faults(health, 1, [SECOND], failures={0: "lost"}) == ["NVML cannot read it (lost)", None]
    assert faults(health, 100, [replace(SECOND, index=0)]) == [None]
    assert faults(health, 101) == ["NVML does not list it", None]
    assert faults(health, 102, [], failures=None) == ["NVML does not list it"] * 2
    assert len(health.news) == 2


def test_a_card_that_was_taken_out_is_listed_until_the_agent_restarts():
    health, restarted = Health(60), Health(60)
    faults(health, 0)
    assert faults(health, 1, [FIRST]) == [None, "NVML does not list it"]
    restarted.recover(CARDS, 2)
    assert faults(restarted, 2, [FIRST]) == [None]


def test_while_nvml_hangs_or_a_check_fails_no_card_is_used(tmp_path, monkeypatch):
    guard, answering, calls = Agent(tmp_path).guard, threading.Event(), []
    mig = DynamicMig(tmp_path, MigSpecs([tmp_path], None), "boot")
    surveyor = CardInventory(guard, mig, CardSettings(patience_seconds=0.05), lambda: None)
    surveyor.health.recover(CARDS, 0)

    def hang():
        calls.append(answering.wait())
        raise ValueError("odd")

    async def faults_after_surveys():
        await surveyor.survey()
        await surveyor.survey()
        hung = guard.cards[0].fault
        answering.set()
        await mig.in_turn(int)
        await surveyor.survey()
        return hung, guard.cards[0].fault

    monkeypatch.setattr(nvml, "survey", hang)
    assert asyncio.run(faults_after_surveys()) == (
        "NVML does not answer",
        "the agent cannot check it (ValueError('odd'))",
    )
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("out", "words"), [({"fault": "hot"}, "unhealthy: hot"), ({"cordoned": True}, "1 cordoned")]
)
def test_a_card_that_is_out_takes_no_pod_and_one_on_its_way_is_moved_or_held(tmp_path, out, words):
    desk = Desk(node(8000, **out))
    assert desk.add(100) is None
    assert words in desk.reason
    agent = Agent(tmp_path, 8000, 8000)
    agent.guard.cards = (replace(FIRST, **out), SECOND)
    assert agent.state(agent.see(on_card_0("moved", 100))) == ([1], False)
    held = agent.see(bound(pod("held", 100, annotations={"gpuslice.io/cards": FIRST.uuid}), "a"))
    assert agent.state(held) == ([0], True)
    agent.guard.cards = CARDS
    agent.settle()
    assert agent.state(held) == ([0], False)


@pytest.mark.parametrize(
    ("before", "wanted", "cordoned", "after"),
    [
        ("", ["1"], True, SECOND.uuid),
        ("0,GPU-gone", ["0,1"], True, f"{FIRST.uuid},GPU-gone,{SECOND.uuid}"),
        ("all", [FIRST.uuid], False, SECOND.uuid),
        ("0 GPU-gone", ["all", "GPU-gone"], False, ""),
    ],
)
def test_cordon_and_uncordon_keep_the_other_cards_as_they_are(before, wanted, cordoned, after):
    marked = kube_node(Node("a", CARDS))
    marked.metadata.annotations[CORDONED_CARDS] = before
    assert with_cordon(marked, wanted, cordoned)[1] == after
    with pytest.raises(InputError, match="node a has no card '2'; it has 0, 1"):
        with_cordon(marked, ["2"], cordoned)
