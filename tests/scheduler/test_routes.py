"""Bad HTTP bodies get one clear error and change no booking."""

import asyncio
import io
import json

import msgspec
import pytest
from aiohttp.test_utils import TestClient, TestServer

from gpuslice.dialects import stray
from gpuslice.scheduler.frontends.routes import extender_app, webhook_app
from gpuslice.scheduler.webhook.mutate import Rules
from tests.builders import container, node, pod
from tests.dialects.others import written
from tests.scheduler.harness import Scheduler

BAD_BODIES = [
    b"",
    b"{",
    b"[]",
    b"null",
    b"{}",
    b'{"Pod": {"metadata": {"name": "\xff"}}, "request": {"uid": "\xff"}, "PodUID": "\xff"}',
    b'{"x": ' + b"[" * 100_000,
    b'{"Pod": {}, "NodeNames": ["a"], "PodUID": "", "request": {}}',
    b'{"Pod": {"spec": {"containers": 3}}, "NodeNames": ["a"], "PodUID": 7, "request": 1}',
]


def post(app, path, *bodies):
    async def call():
        async with TestClient(TestServer(app)) as client:
            replies = [await client.post(path, data=body) for body in bodies]
            return [(reply.status, await reply.text()) for reply in replies]

    return asyncio.run(call())


def filter_body(waiting):
    return msgspec.json.encode({"Pod": waiting, "NodeNames": ["a"]})


@pytest.mark.parametrize("path", ["/filter", "/prioritize", "/bind", "/mutate"])
def test_a_malformed_body(path, caplog):
    scheduler = Scheduler(node(8000))
    scheduler.filter(pod("p", 1000))
    app = extender_app(scheduler.extender, lambda: True)
    for status, text in post(
        webhook_app(Rules("gpuslice")) if path == "/mutate" else app, path, *BAD_BODIES
    ):
        assert status == 400
        assert json.loads(text)["Error"].startswith(f"the body of {path} is unusable: ")
    assert (scheduler.booked(), scheduler.sent, caplog.records) == ([1000], [], [])


@pytest.mark.parametrize("path", ["/filter", "/prioritize", "/bind", "/mutate"])
def test_a_body_has_a_size_limit(path):
    app = extender_app(Scheduler(node(8000)).extender, lambda: True)
    app = webhook_app(Rules("gpuslice")) if path == "/mutate" else app
    bodies = (io.BytesIO(b" " * size) for size in (8 << 20, (8 << 20) + 1))
    assert [status for status, _ in post(app, path, *bodies)] == [400, 413]


def test_the_webhook_limits_a_pods_items_and_does_not_count_those_in_strings():
    def review(containers):
        pod = {"spec": {"containers": containers}}
        return json.dumps({"request": {"uid": "u", "object": pod}})

    quoting = [{"name": "a", "args": [json.dumps(["\\", 0] * 50_000)]}]
    bodies = review([{}] * 50_001), review(quoting), '"' + '\\",' * 200_000
    many, quoted, cut_off = post(webhook_app(Rules("gpuslice")), "/mutate", *bodies)
    assert many == (413, "gpuslice reviews no pod with over 50000 fields and list items")
    assert json.loads(quoted[1])["response"]["allowed"]
    assert cut_off[0] == 400


def test_a_malformed_pod_is_denied_by_the_webhook():
    review = {"request": {"uid": "u", "object": {"spec": {"containers": [{"name": 5}]}}}}
    ((status, text),) = post(webhook_app(Rules("gpuslice")), "/mutate", json.dumps(review))
    answer = json.loads(text)["response"]
    assert (status, answer["uid"], answer["allowed"]) == (200, "u", False)
    assert "spec.containers[0].name" in answer["status"]["message"]


def test_a_bad_quantity_is_a_reason_and_an_unknown_pod_is_not_bound():
    scheduler = Scheduler(node(8000))
    apps = [extender_app(scheduler.extender, lambda: True) for _ in range(2)]
    ((_, text),) = post(apps[0], "/filter", filter_body(pod("p", container(memory="lots"))))
    assert "'lots' is not a quantity" in json.loads(text)["FailedAndUnresolvableNodes"]["a"]
    ((_, text),) = post(apps[1], "/bind", b'{"PodUID": "nobody", "Node": "a"}')
    assert "not waiting to be bound" in json.loads(text)["Error"]
    assert (scheduler.booked(), scheduler.sent) == ([0], [])


def test_nothing_is_scheduled_before_the_first_list():
    scheduler = Scheduler(node(8000))
    app = extender_app(scheduler.extender, lambda: False)
    ((_, text),) = post(app, "/filter", filter_body(pod("p", 1000)))
    assert "has not read the whole cluster" in json.loads(text)["Error"]
    assert scheduler.booked() == [0]


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (written("p", {"amd.com/gpu": 1}), "another maker's"),
        (written("p", {"amd.com/gpu": 1, "nvidia.com/priority": 1}), "nvidia.com/priority"),
        (written("p", None, {"nvidia.com/mig-1g.5gb": "1"}), "written as an annotation"),
        (written("p", None, {"nvidia.com/container.main.colour": "red"}), "not an annotation"),
        (written("p", {"volcano.sh/vgpu-memroy": 1}), "did you mean volcano.sh/vgpu-memory?"),
        (written("p", {"nvidia.com/gpu": 1}), ""),
        ({"spec": {"containers": [{"name": 5}]}}, ""),
    ],
)
def test_a_stray_is_neither_refused_nor_changed_nor_held_until_we_are_ready(raw, words):
    def is_ready():
        raise AssertionError("it does not depend on that")

    review = json.dumps({"request": {"uid": "u", "object": raw}})
    ((_, text),) = post(webhook_app(Rules("gpuslice", is_ready=is_ready)), "/warn", review)
    answer = json.loads(text)["response"]
    said = " ".join(answer.pop("warnings", ()))
    assert (answer, words in said, bool(said)) == ({"uid": "u", "allowed": True}, True, bool(words))


@pytest.mark.parametrize("path", ["/mutate", "/warn"])
def test_overlong_keys_are_not_kept_in_memory(path):
    key = "example.com/" + "x" * 100_000
    pods = written("p", {key: 1}), written("p", {}, {key: "1"})
    app = webhook_app(Rules("gpuslice"))
    bodies = [json.dumps({"request": {"uid": "u", "object": each}}).encode() for each in pods]
    before = stray._is_unknown.cache_info().misses
    answers = [json.loads(text)["response"] for _, text in post(app, path, *bodies)]
    assert {each["allowed"] for each in answers} == {path == "/warn"}
    assert stray._is_unknown.cache_info().misses == before
