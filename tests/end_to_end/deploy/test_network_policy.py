"""The chart's NetworkPolicies, judged by Kubernetes' rules against the ports that its pods have.

The test cluster's network plugin enforces no policy.
"""

import re
from ipaddress import ip_address, ip_network
from typing import NamedTuple

import pytest

from testbed.host import ClusterError
from tests.end_to_end.deploy.conftest import of_kind, pods_of

NAME = "kubernetes.io/metadata.name"
DENY_ALL = {
    "kind": "NetworkPolicy",
    "spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
}


class Peer(NamedTuple):
    address: str
    namespace: str | None = None  # None outside the pods' network


API_SERVER = Peer("192.0.2.1")
TUNNEL = Peer("10.1.0.2", "kube-system")  # as konnectivity, through which it may call
PROMETHEUS = Peer("10.1.0.3", "monitoring")
OUTSIDE = Peer("198.51.100.7")
TENANT = Peer("10.1.0.4", "default")
DNS = Peer("10.1.0.5", "kube-system")
EVERYONE = (API_SERVER, TUNNEL, PROMETHEUS, OUTSIDE, TENANT)
TRIED = {22, 443, 8443, 8888, 9480, 9481, 10250, 10259}


def selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def port_number(pod, port):
    named = {p["name"]: p for c in pod["spec"]["containers"] for p in c.get("ports", ())}
    return named[port]["containerPort"] if isinstance(port, str) else port


def allows(objects, pod, direction, peer, port, protocol="TCP"):
    def is_peer(entry):
        if "ipBlock" in entry:
            return ip_address(peer.address) in ip_network(entry["ipBlock"]["cidr"])
        (selector,) = entry.values()
        return peer.namespace is not None and selects(selector, {NAME: peer.namespace})

    def is_port(entry):
        number = port_number(pod, entry.get("port", port))
        return (entry.get("protocol", "TCP"), number) == (protocol, port)

    def any_or_none(test, entries):
        return not entries or any(map(test, entries))

    policies = [
        spec
        for spec in (each["spec"] for each in of_kind(objects, "NetworkPolicy"))
        if direction in spec["policyTypes"]
        and selects(spec["podSelector"], pod["metadata"]["labels"])
    ]
    return not policies or any(
        any_or_none(is_peer, rule.get("from" if direction == "Ingress" else "to"))
        and any_or_none(is_port, rule.get("ports"))
        for spec in policies
        for rule in spec.get(direction.lower(), ())
    )


def ports_in_use(objects, pod):
    """Those that a Service, a PodMonitor, a probe or a flag names. Loopback is no matter."""
    labels, ports = pod["metadata"]["labels"], set()
    for spec in (each["spec"] for each in of_kind(objects, "Service")):
        if selects({"matchLabels": spec["selector"]}, labels):
            ports |= {each["targetPort"] for each in spec["ports"]}
    for spec in (each["spec"] for each in of_kind(objects, "PodMonitor")):
        assert selects(spec["selector"], labels)
        ports |= {each["port"] for each in spec["podMetricsEndpoints"]}
    for each in pod["spec"]["containers"]:
        ports |= {probe["httpGet"]["port"] for key, probe in each.items() if key.endswith("Probe")}
        ports |= set(map(int, re.findall(r"\(POD_IP\)\]:(\d+)", " ".join(each.get("args", ())))))
    return {port_number(pod, port) for port in ports}


POOLS = {"pools": {name: {"nodeSelector": {"pool": name}} for name in "ab"}}


@pytest.mark.parametrize(
    ("values", "reused"), [({}, False), ({}, True), ({**POOLS, "webhook": {"port": 8443}}, False)]
)
def test_by_default_all_that_is_in_use_works_and_the_scheduler_takes_no_more(
    render, values, reused
):
    objects = render("--set=metrics.podMonitor=true", values=values, reused=reused)
    for name, pod in pods_of(objects).items():
        used = ports_in_use(objects, pod)
        assert len(used) == (2 if "scheduler" in name else 1)
        for peer in EVERYONE:
            reached = {port for port in TRIED if allows(objects, pod, "Ingress", peer, port)}
            assert reached == (used if "scheduler" in name else TRIED)
        assert allows(objects, pod, "Egress", API_SERVER, 16443)
        assert allows(objects, pod, "Egress", DNS, 53, "UDP")


def test_by_default_only_the_schedulers_two_ports_widen_a_stricter_policy(render):
    objects = [*render(), DENY_ALL]
    opened = {
        (name, direction, port)
        for name, pod in pods_of(objects).items()
        for direction in ("Ingress", "Egress")
        for port in TRIED
        if any(allows(objects, pod, direction, peer, port) for peer in EVERYONE)
    }
    assert opened == {("gpuslice-scheduler", "Ingress", port) for port in (9480, 10250)}


@pytest.mark.parametrize(
    "narrowed", [{"apiServerPorts": [6443]}, {"apiServerTo": [{"ipBlock": {"cidr": "0.0.0.0/0"}}]}]
)
def test_with_its_values_it_works_where_all_else_is_denied(render, narrowed):
    policy = {"metricsFrom": [{"namespaceSelector": {}}], **narrowed}
    objects = [*render("--set=metrics.podMonitor=true", values={"networkPolicy": policy}), DENY_ALL]
    for pod in pods_of(objects).values():
        reached = {port for port in TRIED if allows(objects, pod, "Ingress", PROMETHEUS, port)}
        assert reached == ports_in_use(objects, pod)
        assert allows(objects, pod, "Egress", API_SERVER, 6443)
        assert allows(objects, pod, "Egress", DNS, 53, "UDP")
        assert not allows(objects, pod, "Egress", OUTSIDE, 443, "UDP")


def test_each_list_narrows_only_its_own_traffic(render):
    control_plane = [{"ipBlock": {"cidr": "192.0.2.0/28"}}]
    policy = {
        "webhookFrom": control_plane,
        "metricsFrom": [{"namespaceSelector": {"matchLabels": {NAME: "monitoring"}}}],
        "apiServerTo": control_plane,
        "apiServerPorts": [6443],
    }
    objects = render(values={"networkPolicy": policy}, reused=True)
    scheduler, agent = (pods_of(objects)[f"gpuslice-{name}"] for name in ("scheduler", "agent"))

    def peers(pod, direction, port):
        return [peer for peer in EVERYONE if allows(objects, pod, direction, peer, port)]

    assert peers(scheduler, "Ingress", 10250) == [API_SERVER]
    assert peers(scheduler, "Ingress", 9480) == peers(agent, "Ingress", 9481) == [PROMETHEUS]
    for pod in (scheduler, agent):
        assert (peers(pod, "Egress", 6443), peers(pod, "Egress", 443)) == ([API_SERVER], [])


def test_old_replicas_stay_in_reach_while_the_webhooks_port_changes(render):
    old = pods_of(render())["gpuslice-scheduler"]
    assert allows(render("--set=webhook.port=8443"), old, "Ingress", API_SERVER, 10250)


def test_it_can_be_switched_off_and_a_mistyped_peer_is_refused(render):
    assert not of_kind(render("--set=networkPolicy.enabled=false"), "NetworkPolicy")
    with pytest.raises(ClusterError, match="cidr"):
        render(values={"networkPolicy": {"webhookFrom": [{"cidr": "192.0.2.0/28"}]}})
