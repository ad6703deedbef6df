"""`report` on a real Prometheus, against the test's own record of when its pods ran."""

import json
import os
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import httpx2 as httpx
import pytest
import yaml

from testbed.host import CHECKOUT, ClusterError, kill, run, wait_for
from tests.builders import container, manifest
from tests.conftest import GPUSLICE
from tests.end_to_end.api import PODS
from tests.end_to_end.test_backstop import PRELUDE
from tests.monitoring.scrapes import need

ADDRESS = "127.0.0.1:9090"  # in the cluster's own network
SCRAPE_SECONDS = 15  # three times the shortest pod's life
T4, L4, L40S = "Tesla T4", "NVIDIA L4", "NVIDIA L40S"
USABLE_MIB = {T4: 15360 - 448, L4: 23034 - 469, L40S: 46068 - 609}
PRICES = {T4: 0.35, L4: 0.8, L40S: 1.9}
CONTEXT_MIB = 414


@dataclass
class Job:
    name: str
    team: str
    model: str
    booked_cards: float
    used_cards: float
    bound: float | None = None
    ended: float | None = None
    held_from: float | None = None
    held_until: float | None = None

    def card_seconds(self):
        return {
            "booked": self.booked_cards * (self.ended - self.bound),
            "used": self.used_cards * (self.held_until - self.held_from),
        }


class Jobs:
    """A pod is booked from its Binding to its end, as a watch sees them. It logs its own use."""

    def __init__(self, kube):
        self.kube, self.by_name = kube, {}
        self._chance = random.Random(os.environ.get("SOAK_SEED", "1"))
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        watch = self.kube.http.stream("GET", PODS, params={"watch": "true"}, timeout=None)
        with suppress(httpx.HTTPError), watch as reply:  # it ends with the cluster
            for event in map(json.loads, reply.iter_lines()):
                pod = event["object"]
                if job := self.by_name.get(pod["metadata"].get("name")):
                    if pod["spec"].get("nodeName"):
                        job.bound = job.bound or time.time()
                    if event["type"] == "DELETED" or pod["status"]["phase"] == "Succeeded":
                        job.ended = job.ended or time.time()

    def start(self, model, seconds=None, compute=0):
        """On the L40S it takes the whole card."""
        name, team = f"job{len(self.by_name)}", "ab"[len(self.by_name) // 2 % 2]
        memory = self._chance.randrange(2000, 4000)
        held = self._chance.randrange(600, memory - CONTEXT_MIB, 2)
        script = (
            f"{PRELUDE}; alloc({held} * MIB); print(time.time(), flush=True); "
            f"time.sleep({seconds or self._chance.uniform(5, 60)}); "
            "print(time.time(), flush=True); os._exit(0)"
        )
        limits = {"memory": memory, **({"compute": compute} if compute else {})}
        made = manifest(
            name,
            container(command=["python", "-c", script], **{"gpu": 1} if model == L40S else limits),
            annotations={"gpuslice.io/models": model},
            restartPolicy="Never",
        )
        made["metadata"]["labels"] = {"team": team}
        usable = USABLE_MIB[model]
        booked = 1 if model == L40S else max(memory / usable, compute / 100)
        job = self.by_name[name] = Job(name, team, model, booked, (held + CONTEXT_MIB) / usable)
        self.kube.create(made)
        time.sleep(2)
        return job

    def logged(self, job):
        reply = self.kube.http.get(f"{PODS}/{job.name}/log")
        return list(map(float, reply.text.split())) if reply.status_code == 200 else []

    def wait_until_running(self):
        for job in self.by_name.values():
            if job.held_from is None:
                job.held_from = wait_for(lambda j=job: self.logged(j), f"{job.name} to start")[0]

    def delete(self, job):
        job.held_until = time.time()
        self.kube.delete(job.name)

    def ended_since(self, then, *models):
        ended = (job for job in self.by_name.values() if job.ended and job.ended > then)
        return {f"default/{job.name}" for job in ended if job.model in models}

    def wait_until_ended(self):
        self.wait_until_running()
        for job in self.by_name.values():
            wait_for(lambda j=job: j.ended, f"{job.name} to end")
            job.held_until = job.held_until or self.logged(job)[1]


class Prometheus:
    def __init__(self, kube):
        self._kube, self._folder = kube, kube.cluster.folder / "prometheus"
        self._folder.mkdir()
        rules = yaml.safe_load((CHECKOUT / "deploy/monitoring/chargeback.yaml").read_text())
        rules["groups"][0]["interval"] = "10s"
        (self._folder / "rules.yaml").write_text(json.dumps(rules))
        job = {"job_name": "gpuslice", "honor_labels": True}
        config = {
            "global": {"scrape_interval": f"{SCRAPE_SECONDS}s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{**job, "file_sd_configs": [{"files": ["targets.json"]}]}],
        }
        (self._folder / "config.yaml").write_text(json.dumps(config))
        self.find_agents()
        flags = [f"--config.file={self._folder}/config.yaml", f"--web.listen-address={ADDRESS}"]
        flags.append(f"--storage.tsdb.path={self._folder}/data")
        kube.cluster.start("prometheus", kube.cluster.in_network("prometheus", *flags))

    def find_agents(self):
        agents = [self._kube.deployment.agent(node).running()[0] for node in ("n1", "n2")]
        targets = [f"{each.variables['POD_IP']}:9481" for each in agents]
        (self._folder / "new").write_text(json.dumps([{"targets": targets}]))
        (self._folder / "new").replace(self._folder / "targets.json")

    def _run(self, *command):
        return json.loads(run(*self._kube.cluster.in_network("env", "-i", *command, "-o", "json")))

    def value(self, query):
        found = self._run(need("promtool"), "query", "instant", f"http://{ADDRESS}", query)
        if not found:
            raise ClusterError(f"{query} has no result")
        return float(found[0]["value"][1])

    def wait_for_scrapes(self, after):
        query = f"count(gpuslice_agent_ready == 1 and timestamp(up) > {after})"
        wait_for(lambda: self.value(query) == 2, "both agents to be scraped")

    def report(self, *flags):
        return self._run(*GPUSLICE, "report", f"--prometheus=http://{ADDRESS}", *flags)


@pytest.fixture
def prometheus(kube):
    need("prometheus")
    yield Prometheus(kube)
    kube.cluster.daemon("prometheus").stop()


def kill_an_agent_while_pods_end(jobs):
    deployment = jobs.kube.deployment
    deleted, finishing = jobs.start(T4, 60), jobs.start(T4, 14)
    jobs.wait_until_running()
    time.sleep(4)
    deployment.agent("n1").stop()
    assert (deleted.ended, finishing.ended) == (None, None)
    jobs.start(L4)
    jobs.delete(deleted)
    jobs.start(L4, 5)
    wait_for(lambda: deleted.ended and finishing.ended, "two pods to end unseen")
    deployment.ensure_running()
    return {f"default/{job.name}" for job in (deleted, finishing)}


def fail_over(jobs):
    deployment = jobs.kube.deployment
    old = deployment.leader()
    old.hold()
    kill(old.pid)
    jobs.start(T4)
    assert wait_for(deployment.leader, "the other replica to lead").pod != old.pod
    jobs.start(L4)
    deployment.ensure_running()


def replace_an_agents_pod(jobs, prometheus):
    """As an upgrade does. The new pod has another address, so all its series are new."""
    deployment = jobs.kube.deployment
    jobs.wait_until_running()
    (old,), stopped = deployment.agent("n2").running(), time.time()
    jobs.kube.cluster.kubectl("-n=gpuslice", "delete", "pod", old.pod)
    deployment.ensure_running()
    assert deployment.agent("n2").running()[0].variables["POD_IP"] != old.variables["POD_IP"]
    prometheus.find_agents()
    return jobs.ended_since(stopped, L4, L40S)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_report_agrees_with_the_pods_across_restarts_and_a_failover(kube, prometheus):
    prometheus.wait_for_scrapes(0)
    jobs, started = Jobs(kube), time.time()
    for model, seconds in ((T4, 60), (L4, 60), (L40S, 45), (T4, 5), (T4, None), (L4, None)):
        jobs.start(model, seconds)
    ended_unseen = kill_an_agent_while_pods_end(jobs)
    for model in (T4, L4, T4):
        jobs.start(model, compute=30)
    fail_over(jobs)
    for model, seconds in ((L40S, 60), (T4, 5), (L4, 50), (T4, None)):
        jobs.start(model, seconds)
    ended_unseen |= replace_an_agents_pod(jobs, prometheus)
    for model in (T4, L4) * 3:
        jobs.start(model)
    jobs.wait_until_ended()
    prometheus.wait_for_scrapes(time.time() + 2)
    time.sleep(1)  # a report ends at the last whole second, which may be before those scrapes

    groups = {
        "namespace": lambda job: "default",
        "label=team": lambda job: job.team,
        "model": lambda job: job.model,
        "pod": lambda job: f"default/{job.name}",
    }
    since = f"--since={time.time() - started + 10:.0f}s"
    prices = [f"--price={model}={price}" for model, price in PRICES.items()]
    reports = {by: prometheus.report(since, f"--by={by}", *prices) for by in groups}
    errors = {}
    for by, name_of in groups.items():
        expected = {name_of(job): Counter() for job in jobs.by_name.values()}
        for job in jobs.by_name.values():
            expected[name_of(job)].update(job.card_seconds())
        assert {row["name"] for row in reports[by]["rows"]} == expected.keys()
        for row in reports[by]["rows"]:
            for kind, seconds in expected[row["name"]].items():
                error = errors[by, row["name"], kind] = (
                    row[f"{kind}_card_hours"] * 3600 / seconds - 1
                )
                print(f"{by} {row['name']}: {seconds:.2f} card-seconds {kind}, {error:+.2%}")
    assert max(abs(errors["namespace", "default", kind]) for kind in ("booked", "used")) < 0.02
    for (by, name, kind), error in errors.items():
        if kind == "booked" and name not in ended_unseen:  # whose ends the agent must estimate
            assert abs(error) < 0.02, (by, name)
    total = reports["namespace"]["total"]
    cost = sum(PRICES[job.model] * job.card_seconds()["booked"] for job in jobs.by_name.values())
    assert total["cost"] == pytest.approx(cost / 3600, rel=0.02)
    assert total["unmeasured_card_hours"] < 0.02 * total["booked_card_hours"]

    for kind in ("booked", "used"):
        query = f"sum(sum_over_time(namespace_model:gpuslice_{kind}_card_seconds:added[1h])) / 3600"
        reported = pytest.approx(total[f"{kind}_card_hours"], abs=2e-6)
        wait_for(lambda q=query, r=reported: prometheus.value(q) == r, "the rules to agree", 30)
    assert prometheus.value("sum(resets(gpuslice_pod_booked_card_seconds_total[1h]))") == 0
    naive = prometheus.value("sum(increase(gpuslice_pod_booked_card_seconds_total[1h])) / 3600")
    print(f"increase() is off by {naive / total['booked_card_hours'] - 1:+.1%}")
