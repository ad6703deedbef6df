"""Members of gangs and PodGroups, as each system writes them."""

import msgspec

from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_groups import CoschedulingGroup, KaiGroup, KubernetesGroup, VolcanoGroup
from tests.builders import container, manifest

VERSIONS = {
    KubernetesGroup: "v1alpha2",
    CoschedulingGroup: "v1alpha1",
    VolcanoGroup: "v1beta1",
    KaiGroup: "v2alpha2",
}
LINKS = {
    KubernetesGroup: {"schedulingGroup": {"podGroupName": "g"}},
    CoschedulingGroup: {"labels": {"scheduling.x-k8s.io/pod-group": "g"}},
    VolcanoGroup: {"annotations": {"scheduling.k8s.io/group-name": "g"}},
    KaiGroup: {"annotations": {"pod-group-name": "g"}},
}


def ours(size, name="g", **more):
    keys = {"gang": name, "gang-size": size} | {f"gang-{key}": each for key, each in more.items()}
    return {f"gpuslice.io/{key}": str(each) for key, each in keys.items() if each is not None}


def member(name="p", mib=None, labels=None, **options):
    made = manifest(name, mib or container(), **options)
    made["metadata"]["labels"] = labels or {}
    return made


def typed_member(*arguments, **options):
    return msgspec.convert(member(*arguments, **options), Pod)


def group(kind, size, name="g", **spec):
    if kind is KubernetesGroup:
        spec.setdefault("schedulingPolicy", {"gang": {"minCount": size}})
    elif size is not None:
        spec["minMember"] = size
    version = f"{kind.API_GROUP}/{VERSIONS[kind]}"
    return {"apiVersion": version, "kind": "PodGroup", "metadata": {"name": name}, "spec": spec}


def typed_group(kind, *arguments, **spec):
    return msgspec.convert(group(kind, *arguments, **spec), kind)
