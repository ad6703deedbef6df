"""PriorityClasses, and the priority that the API server would give a new pod."""

import difflib

from msgspec.structs import replace

from gpuslice.core.model.errors import InvalidRequest
from gpuslice.kube.objects import Metadata, Pod, PriorityClass

_BUILT_IN = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class PriorityClasses:
    def __init__(self) -> None:
        self.unlisted: str | None = None  # why a live cluster's are not known
        self._classes = {name: PriorityClass(Metadata(name), n) for name, n in _BUILT_IN.items()}
        self._default: PriorityClass | None = None
        self._has_the_clusters = False
        self._told_by_pods: dict[str, PriorityClass] = {}

    def see(self, found: PriorityClass, in_cluster: bool) -> None:
        self._classes[found.metadata.name] = found
        self._has_the_clusters |= in_cluster
        defaults = [each for each in self._classes.values() if each.global_default]
        self._default = min(defaults, key=lambda each: each.value, default=None)

    def learn_from(self, pod: Pod) -> None:
        """A pod of the cluster tells the value of its class, in case the classes are not listed."""
        name, value = pod.spec.priority_class_name, pod.spec.priority
        if name and value is not None and name not in self._told_by_pods:
            told = self._told_by_pods[name] = PriorityClass(Metadata(name), value)
            if pod.spec.preemption_policy == "Never":
                told.preemption_policy = "Never"

    def applied_to(self, pod: Pod) -> Pod:
        """Raises InvalidRequest if the pod has no priority and its class exists nowhere."""
        spec, name = pod.spec, pod.spec.priority_class_name
        known = self._classes
        if name not in known and not self._has_the_clusters:
            known = self._told_by_pods
        found = known.get(name) if name or spec.priority is not None else self._default
        if found is None:
            if name and spec.priority is None and self.unlisted is None:
                raise InvalidRequest(self._about_missing(name))
            return pod
        filled = replace(
            spec,
            priority=found.value if spec.priority is None else spec.priority,
            priority_class_name=found.metadata.name,
            preemption_policy=spec.preemption_policy or found.preemption_policy,
        )
        return replace(pod, spec=filled)

    def _about_missing(self, name: str) -> str:
        advice = "add it to the files"
        if not self._has_the_clusters:
            advice += ", as `kubectl get priorityclasses -o yaml` prints it"
        if close := difflib.get_close_matches(name, self._classes.keys() - _BUILT_IN.keys(), 1):
            advice = f"did you mean {close[0]}?"
        return f"there is no PriorityClass {name}, so the API server would refuse it; {advice}"
