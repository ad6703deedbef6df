"""KServe's InferenceService and LLMInferenceService, with what they inherit from other objects."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, field
from msgspec.structs import replace

from gpuslice.core.model.units import Count, whole_number
from gpuslice.dialects.stray import looks_like_request
from gpuslice.kube.objects import Pod
from gpuslice.offline.workloads.knative import least_scale
from gpuslice.offline.workloads.leader_worker_set import (
    LeaderAndWorkers,
    LeaderWorkerSpec,
    leaders_and_workers,
)
from gpuslice.offline.workloads.templates import (
    Fields,
    Made,
    Missing,
    Shape,
    Workload,
    copies,
    shaped,
    together,
    with_names,
)

_GROUP = "serving.kserve.io/"
_RUNTIMES = (_GROUP + "ServingRuntime", _GROUP + "ClusterServingRuntime")
_MAIN, _WORKER = "kserve-container", "worker-container"
# Each holds the main container. All but `model` are also the name of a model format.
_SERVERS = (
    *("model", "sklearn", "xgboost", "tensorflow", "pytorch", "triton", "onnx", "huggingface"),
    *("pmml", "lightgbm", "paddle", "art", "alibi", "aix"),
)
_METADATA = ("labels", "annotations")
_CARDS = "nvidia.com/gpu"
_Size = Annotated[int, Meta(ge=1)]


class _Format(Shape):
    name: str = ""
    auto_select: bool = False
    priority: int = 0


class _Server(Shape):
    runtime: str = ""
    model_format: _Format | None = None


class _Workers(Shape):
    pipeline_parallel_size: _Size = 1
    tensor_parallel_size: _Size = 1


def inference_service(service: Workload) -> Made:
    names = [each for each in ("predictor", "transformer", "explainer") if _has(service, each)]
    if not names:
        raise Missing("spec.predictor is missing")
    return together(part for name in names for part in _component(service, name))


def _has(service: Workload, component: str) -> bool:
    return bool(service.read(f"spec.{component}", Fields, None))


def _component(service: Workload, component: str) -> Iterator[Made]:
    path, name, merged = f"spec.{component}", f"{service.name}-{component}", service.files.merged
    own = with_names(service.read(path, Fields), _MAIN, f"{path}.containers")
    base: Fields = {}
    if key := next((each for each in _SERVERS if each in own), None):
        server = service.read(f"{path}.{key}", Fields)
        own["containers"] = merged(
            [server | {"name": _MAIN}], own["containers"] or [{"name": _MAIN}]
        )
        if component == "predictor":
            base = _runtime(service, service.read(f"{path}.{key}", _Server), key, own)
    # The service's labels and annotations go to its pods, over the runtime's.
    inherited = {key: service.read(f"metadata.{key}", Fields, {}) for key in _METADATA}
    spec = merged(merged(base, inherited), own)
    pod = _pod(service, spec, spec, path, name)
    least = service.count(f"{path}.minReplicas", 1)
    count = max(1, least, least_scale(pod.metadata.annotations))
    if "workerSpec" not in own:
        yield copies(pod, name, count)
        return
    path = f"{path}.workerSpec"
    fields = with_names(service.read(path, Fields), _WORKER, f"{path}.containers")
    main = (fields["containers"] or [{}])[0] | {"name": _WORKER}
    fields = merged(base.get("workerSpec"), fields | {"containers": [main]})
    worker = _pod(service, fields, spec, path, f"{name}-worker")
    by_stage = pod.metadata.annotations.get("multinode/executor-backend") == "mp"
    sizes = _spread(shaped(fields, _Workers, path), _cards(pod), _cards(worker), by_stage)
    yield copies(_with_cards(pod, sizes[0]), name, count)
    yield copies(_with_cards(worker, sizes[1]), f"{name}-worker", sizes[2])


def _pod(service: Workload, spec: Fields, metadata: Fields, path: str, name: str) -> Pod:
    """KServe has a pod's labels and annotations beside its containers."""
    fields = {"metadata": {key: metadata.get(key, {}) for key in _METADATA}, "spec": spec}
    return service.template(shaped(fields, Pod, path), "ReplicaSet", name)


def _runtime(service: Workload, server: _Server, key: str, own: Fields) -> Fields:
    """The spec of the runtime that it names, or of the first that is for its model's format."""
    wanted = server.model_format.name if server.model_format else key
    name = server.runtime or _chosen_runtime(service, wanted, "workerSpec" in own)
    runtime = service.uses(_RUNTIMES[0], name) or service.uses(_RUNTIMES[1], name)
    if runtime is None:
        if not service.requests:
            which = f"the runtime {name}" if name else "its runtime"
            service.assume(f"{which} is not in the files, so is taken to ask for no card")
        return {}
    spec = runtime.read("spec", Fields, {})
    return with_names(spec, _MAIN, f"{runtime.name}: spec.containers")


def _chosen_runtime(service: Workload, wanted: str, has_workers: bool) -> str:
    choices = [
        (rank, -each.priority, name)
        for rank, kind in enumerate(_RUNTIMES)
        for name, runtime in service.files.named(kind, service.namespace).items()
        if not runtime.read("spec.disabled", bool, False)
        and bool(runtime.read("spec.workerSpec", object, None)) == has_workers
        for each in runtime.read("spec.supportedModelFormats", list[_Format], [])
        if each.auto_select and each.name == wanted
    ]
    return min(choices)[2] if choices else ""


def _spread(workers: _Workers, head: int, each: int, by_stage: bool) -> tuple[int, int, int]:
    """The cards of the head, those of each worker, and the workers, as KServe works them out."""
    stages, width = workers.pipeline_parallel_size, workers.tensor_parallel_size
    total = stages * width
    if by_stage:
        return width, width, stages - 1
    if not each:
        return head or 1, 1, max(0, total - (head or 1))
    count = 0 if head >= total else -(-total // each) - 1
    return (head if head and count else total - each * count), each, count


def _count_key(pod: Pod) -> str:
    limits = pod.spec.containers[0].resources.limits
    others = (key for key in limits if looks_like_request(key) and key.endswith(("gpu", "gaudi")))
    return next(others, _CARDS)


def _cards(pod: Pod) -> int:
    asked = pod.spec.containers[0].resources
    return max(0, whole_number((asked.limits | asked.requests).get(_count_key(pod), 0)))


def _with_cards(pod: Pod, count: int) -> Pod:
    (main, *others), cards = pod.spec.containers, {_count_key(pod): count}
    asked = main.resources
    asked = replace(asked, limits=asked.limits | cards, requests=asked.requests | cards)
    containers = [replace(main, resources=asked), *others]
    return Pod(pod.metadata, replace(pod.spec, containers=containers))


class _Parallelism(Shape):
    data: Count = 0
    data_local: Count = 0
    pipeline: Count = 1

    @property
    def pods(self) -> int:
        return max(1, self.data // max(1, self.data_local) if self.data else self.pipeline)


class _Scaling(Shape):
    min_replicas: Count = 1


class _Stage(Shape):
    """What decodes, or what fills in the prompt's cache before that."""

    replicas: Count | None = None
    scaling: _Scaling = field(default_factory=_Scaling)
    parallelism: _Parallelism = field(default_factory=_Parallelism)
    template: Fields | None = None
    worker: Fields | None = None


class _Reference(Shape):
    name: str


def llm_service(service: Workload) -> Made:
    spec: Fields = {}
    for each in service.read("spec.baseRefs", list[_Reference], []):
        if config := service.uses(_GROUP + "LLMInferenceServiceConfig", each.name):
            spec = service.files.merged(spec, config.read("spec", Fields, {}))
        else:
            service.assume(f"the config {each.name} is not in the files, so is left out")
    spec = service.files.merged(spec, service.read("spec", Fields, {}))
    parts = [_stage(service, spec, "spec", "")]
    if "prefill" in spec:
        parts.append(_stage(service, spec["prefill"], "spec.prefill", "-prefill"))
    return together(parts)


def _stage(service: Workload, fields: Fields, path: str, suffix: str) -> Made:
    stage = shaped(fields, _Stage, path)
    count = max(1, stage.scaling.min_replicas) if stage.replicas is None else stage.replicas
    name = f"{service.name}-kserve{'' if stage.worker is None else '-mn'}{suffix}"

    def pod(spec: Fields | None, key: str) -> Pod:
        spec = with_names(spec or {}, "main", f"{path}.{key}.containers")
        spec["containers"] = spec["containers"] or [{"name": "main"}]  # from KServe's presets
        return _pod(service, spec, fields, f"{path}.{key}", name)

    if stage.worker is None:
        return copies(pod(stage.template, "template"), name, count)
    group = LeaderAndWorkers(
        worker_template=pod(stage.worker, "worker"),
        leader_template=pod(stage.template, "template"),
        size=stage.parallelism.pods,
    )
    spec = LeaderWorkerSpec(leader_worker_template=group, replicas=count)
    return leaders_and_workers(service, spec, name)
