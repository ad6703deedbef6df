"""Which pods gpuslice binds by itself: those in which it understands every field.

A field that is not listed here may be one by which a later kube-scheduler rules nodes out.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from gpuslice.kube.objects import Pod

OTHER_CLAIMS = "spec.resourceClaims"
_DIRECT, _CLAIMS = "-direct", "-claims"
_SPEC = frozenset(
    """activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig dnsPolicy
    enableServiceLinks hostAliases hostIPC hostNetwork hostPID hostUsers hostname imagePullSecrets
    initContainers nodeName nodeSelector os overhead preemptionPolicy priority priorityClassName
    readinessGates resources restartPolicy runtimeClassName schedulerName schedulingGates
    securityContext serviceAccount serviceAccountName setHostnameAsFQDN shareProcessNamespace
    subdomain terminationGracePeriodSeconds tolerations volumes""".split()  # noqa: SIM905
)
_CONTAINER = frozenset(
    """args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports
    readinessProbe resizePolicy resources restartPolicy securityContext startupProbe stdin stdinOnce
    terminationMessagePath terminationMessagePolicy tty volumeMounts workingDir""".split()  # noqa: SIM905
)
# These need nothing of a node, so kube-scheduler's volume checks pass over them.
_VOLUME = frozenset(
    {"name", "configMap", "downwardAPI", "emptyDir", "hostPath", "nfs", "projected", "secret"}
)
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

# A field's own fields, or None where nothing below it matters. The items of a list are alike.
_Known = Mapping[str, "_Known | None"]
_RESOURCES: _Known = dict.fromkeys(("limits", "requests"))
_REQUIREMENT: _Known = dict.fromkeys(("key", "operator", "values"))
_TERMS: _Known = {
    "nodeSelectorTerms": dict.fromkeys(("matchExpressions", "matchFields"), _REQUIREMENT)
}
_CONTAINERS: _Known = {
    **dict.fromkeys(_CONTAINER),
    "resources": {**_RESOURCES, "claims": dict.fromkeys(("name", "request"))},
    "ports": dict.fromkeys(("containerPort", "name", "protocol")),
}
_KNOWN: _Known = {
    **dict.fromkeys(_SPEC),
    "affinity": {"nodeAffinity": {_REQUIRED: _TERMS}, "podAffinity": {}, "podAntiAffinity": {}},
    "containers": _CONTAINERS,
    "initContainers": _CONTAINERS,
    "resourceClaims": dict.fromkeys(("name", "resourceClaimName", "resourceClaimTemplateName")),
    "resources": _RESOURCES,
    "schedulingGroup": {"podGroupName": None},
    "tolerations": dict.fromkeys(("effect", "key", "operator", "tolerationSeconds", "value")),
    "volumes": dict.fromkeys(_VOLUME),
}


class OurNames(NamedTuple):
    """The values of `schedulerName` that the webhook gives."""

    profile: str
    direct: str  # for ordinary pods. No kube-scheduler has it, so none looks at them
    claims: str  # a second profile, for other pods whose claims are all ours to allocate


def our_names(scheduler_name: str) -> OurNames:
    return OurNames(scheduler_name, scheduler_name + _DIRECT, scheduler_name + _CLAIMS)


def minds_claims(pod: Pod) -> bool:
    """Whether a kube-scheduler looks at the claims of this pod of ours."""
    return not pod.spec.scheduler_name.endswith((_DIRECT, _CLAIMS))


def unusual_field(spec: Mapping[str, Any], our_claims: Container[str] = ()) -> str | None:
    """The first field of a pod's spec, as JSON, that takes kube-scheduler to judge."""
    if any(each.get("name") not in our_claims for each in spec.get("resourceClaims") or ()):
        return OTHER_CLAIMS
    for toleration in spec.get("tolerations") or ():
        if toleration.get("operator") not in (None, "", "Equal", "Exists"):
            return "spec.tolerations.operator"
    return next(_unknown(spec, _KNOWN, "spec"), None)


def _unknown(value: object, known: _Known, path: str) -> Iterator[str]:
    for fields in value if isinstance(value, list) else [value]:
        for name, inner in fields.items() if isinstance(fields, dict) else ():
            if name not in known:
                # An empty object can be a choice, as of a kind of volume. An empty list is none.
                if inner is not None and inner != []:
                    yield f"{path}.{name}"
            elif (below := known[name]) is not None:
                yield from _unknown(inner, below, f"{path}.{name}")
