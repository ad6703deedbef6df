"""Argo's workflows, as the most pods that their steps may need at once."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import field

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.units import Count
from gpuslice.files.documents import parse_documents
from gpuslice.kube.objects import Pod, PodClaim, PodSpec
from gpuslice.offline.objects.requests import Found, marked, marks_in
from gpuslice.offline.workloads.argo.overlap import Load, Step, at_most, in_turn, of_graph
from gpuslice.offline.workloads.argo.variables import (
    Parameters,
    Values,
    as_text,
    filled,
    filled_in,
    values_of,
)
from gpuslice.offline.workloads.templates import (
    Fields,
    Made,
    Role,
    Shape,
    Workload,
    copies,
    shaped,
    together,
)

_MOST_CALLS, _MOST_DEPTH = 5000, 50
_BARE_VARIABLE = re.compile(r"(:\s+)(\{\{[^{}'\n]*\}\})(?=\s*($|[,}]))", re.MULTILINE)
_INHERITED = ("nodeSelector", "affinity", "tolerations", "schedulerName", "resourceClaims")
_OF_POD = (*_INHERITED, "priorityClassName", "initContainers")
_RUNS_POD = ("container", "script", "containerSet")


class _Reference(Shape):
    name: str = ""
    template: str = ""
    cluster_scope: bool = False


class _Call(Shape):
    name: str = ""
    template: str = ""
    template_ref: _Reference | None = None
    inline: Fields | None = None
    arguments: Parameters = field(default_factory=Parameters)
    with_items: list[Any] | None = None
    with_param: str | None = None
    with_sequence: Fields | None = None
    dependencies: list[str] = field(default_factory=list)
    depends: str = ""


class _Graph(Shape):
    tasks: list[_Call] = field(default_factory=list)


class _Template(Shape):
    name: str = ""
    inputs: Parameters = field(default_factory=Parameters)
    steps: list[list[_Call]] = field(default_factory=list)
    dag: _Graph = field(default_factory=_Graph)
    parallelism: Count | None = None
    container: Fields | None = None
    script: Fields | None = None
    container_set: Fields | None = None
    sidecars: list[Fields] = field(default_factory=list)
    pod_spec_patch: str = ""
    daemon: bool = False


class _Spec(Shape):
    entrypoint: str = ""
    on_exit: str = ""
    arguments: Parameters = field(default_factory=Parameters)
    parallelism: Count | None = None
    template_defaults: Fields = field(default_factory=dict)
    pod_metadata: Fields = field(default_factory=dict)
    pod_priority_class_name: str = ""
    pod_spec_patch: str = ""


def workflow(workload: Workload, spec: str = "spec") -> Made:
    fields, home = workload.read(spec, Fields), workload
    if reference := workload.read(f"{spec}.workflowTemplateRef", _Reference, None):
        if (library := _library(workload, reference)) is None:
            return Made([], [])
        fields, home = workload.files.merged(library.read("spec", Fields), fields), library
    run = _Run(workload, fields, spec, home)
    load = run.load()
    if len(run.steps) > 1 and any(step.asked for step in load):
        workload.assume(
            "planned as the most pods that its steps may need at once; a step that can have an "
            "earlier or later one's cards is not shown"
        )
    names: Counter[str] = Counter()
    parts = []
    for step, count in load.items():
        names[step.name] += 1
        again = f"-{names[step.name]}" if names[step.name] > 1 else ""
        parts.append(copies(step.pod, f"{workload.name}-{step.name}{again}", count))
    made = together(parts)
    return made._replace(roles=[*made.roles, *(Role(each.pod, 0) for each in run.all_steps())])


def _library(workload: Workload, reference: _Reference) -> Workload | None:
    kind = f"{'Cluster' if reference.cluster_scope else ''}WorkflowTemplate"
    if (found := workload.uses(f"argoproj.io/{kind}", reference.name)) is None:
        workload.assume(f"the {kind} {reference.name} is not in the files, so is left out")
    return found


class _Run:
    """Follows the calls from a workflow's entry point, as if every condition holds."""

    def __init__(self, workload: Workload, fields: Fields, path: str, home: Workload) -> None:
        self._workload, self._fields, self._path, self._home = workload, fields, path, home
        self._spec = shaped(fields, _Spec, path)
        self._arguments = values_of(self._spec.arguments, {})
        self._globals = {f"workflow.parameters.{k}": v for k, v in self._arguments.items()}
        self._templates = {home: _by_name(fields.get("templates", []), path)}
        self._called: set[tuple[Workload, str]] = set()
        self._calls = 0
        # A step's own claims replace these, and they may all have their own.
        shared = shaped(fields.get("resourceClaims", []), list[PodClaim], f"{path}.resourceClaims")
        workload.files.note_read(marks_in(Pod(spec=PodSpec(resource_claims=shared))))
        self.steps: dict[tuple[int, str, str], Step] = {}

    def load(self) -> Load:
        spec, home = self._spec, self._home
        entries = [spec.entrypoint, spec.on_exit] if spec.entrypoint else self._templates[home]
        loads = (self._named(home, name, self._arguments, ()) for name in entries if name)
        return at_most(in_turn(loads), spec.parallelism)

    def all_steps(self) -> list[Step]:
        """With those that nothing calls, whose requests are in their right place all the same."""
        for home, templates in list(self._templates.items()):
            for name in templates:
                if (home, name) not in self._called:
                    self._named(home, name, {}, ())
        return list(self.steps.values())

    def _named(self, home: Workload, name: str, given: Values, stack: tuple[int, ...]) -> Load:
        if home not in self._templates:
            self._templates[home] = _by_name(home.read("spec.templates", list[Fields], []), "spec")
        if (fields := self._templates[home].get(name)) is None:
            self._workload.assume(f"the template {name} is not in the files, so is left out")
            return Counter()
        self._called.add((home, name))
        return self._template(home, fields, name, given, stack)

    def _template(
        self, home: Workload, fields: Fields, name: str, given: Values, stack: tuple[int, ...]
    ) -> Load:
        if id(fields) in stack:  # a loop, whose rounds follow each other
            return Counter()
        self._calls += 1
        if self._calls > _MOST_CALLS or len(stack) > _MOST_DEPTH:
            raise InputError(f"it has over {_MOST_CALLS} steps, or calls {_MOST_DEPTH} deep")
        stack, path = (*stack, id(fields)), f"{self._path}.templates[{name}]"
        template = shaped(fields, _Template, path)
        inputs = values_of(template.inputs, self._globals) | given
        values = self._globals | {f"inputs.parameters.{k}": v for k, v in inputs.items()}
        if any(key in fields for key in _RUNS_POD):
            return Counter([self._step(fields, name, values, path)])
        groups = (
            sum((self._call(home, each, values, stack) for each in group), Counter[Step]())
            for group in template.steps
        )
        tasks = {each.name: each for each in template.dag.tasks}
        loads = {name: self._call(home, task, values, stack) for name, task in tasks.items()}
        needs = {name: _needs(task) & tasks.keys() for name, task in tasks.items()}
        return at_most(in_turn(groups) + of_graph(loads, needs), template.parallelism)

    def _call(self, home: Workload, call: _Call, values: Values, stack: tuple[int, ...]) -> Load:
        load: Load = Counter()
        for item, count in self._items(call, values):
            given, once = values_of(call.arguments, values | item), Counter[Step]()
            if call.inline:
                once = self._template(home, call.inline, call.name, given, stack)
            elif call.template_ref is None:
                once = self._named(home, filled(call.template, values), given, stack)
            elif library := _library(self._workload, call.template_ref):
                once = self._named(library, call.template_ref.template, given, stack)
            load.update({step: n * count for step, n in once.items() if count})
        return load

    def _items(self, call: _Call, values: Values) -> Iterator[tuple[Values, int]]:
        """The variables of a loop's rounds, each with how many rounds have them."""
        items: Any = call.with_items
        if call.with_param is not None:
            with suppress(ValueError, RecursionError):
                items = json.loads(filled(call.with_param, values))
        if sequence := {k: filled(str(v), values) for k, v in (call.with_sequence or {}).items()}:
            with suppress(ValueError):
                ends = (int(sequence.get(key, 0)) for key in ("end", "start"))
                yield {}, max(0, int(sequence.get("count", abs(next(ends) - next(ends)) + 1)))
                return
        if isinstance(items, list):
            for item in items:
                parts = item.items() if isinstance(item, dict) else ()
                yield {"item": as_text(item)} | {f"item.{k}": as_text(v) for k, v in parts}, 1
            return
        if sequence or call.with_param is not None:
            self._workload.assume(f"the rounds of {call.name} are not known yet, so one is planned")
        yield {}, 1

    def _step(self, fields: Fields, name: str, values: Values, path: str) -> Step:
        merged, own = self._workload.files.merged, id(fields)
        used = {
            k: v
            for k, v in self._spec.template_defaults.items()
            if k in fields or k not in _RUNS_POD
        }
        fields = merged(used, fields)
        template = shaped(fields, _Template, path)
        patches = (self._spec.pod_spec_patch, template.pod_spec_patch)
        metadata = merged(self._spec.pod_metadata, fields.get("metadata", {}))
        key = (own, filled("\n".join(patches), values), filled(repr(metadata), values))
        if key not in self.steps:
            spec = {each: self._fields[each] for each in _INHERITED if each in self._fields}
            spec["priorityClassName"] = self._spec.pod_priority_class_name
            spec |= {each: fields[each] for each in _OF_POD if each in fields}
            spec["containers"] = [*_main_containers(template, path), *template.sidecars]
            for patch in filter(None, patches):
                spec = merged(spec, self._patch(patch, values, name))
            pod = shaped(filled_in({"metadata": metadata, "spec": spec}, values), Pod, path)
            self.steps[key] = Step(name, self._workload.template(_resolved(pod)), template.daemon)
        return self.steps[key]

    def _patch(self, text: str, values: Values, name: str) -> Any:
        workload = self._workload
        written = _BARE_VARIABLE.sub(r"\1'\2'", filled(text, values))
        try:
            (patch,) = parse_documents(written.encode(errors="replace"), "")
            found: list[Found] = []
            patch = marked(shaped(patch, Fields, ""), found, (f"the podSpecPatch of {name}",))
            shaped(patch, PodSpec, "")
        except (InputError, ValueError):
            workload.assume(f"the podSpecPatch of {name} cannot be read yet, so is left out")
            return {}
        workload.files.note_read([text])
        workload.requests += found
        return patch


def _by_name(templates: Any, path: str) -> dict[str, Fields]:
    listed = shaped(templates, list[Fields], f"{path}.templates")
    return {str(each.get("name", "")): each for each in listed}


def _main_containers(template: _Template, path: str) -> list[Fields]:
    if template.container_set is None:
        return [(template.container or template.script or {}) | {"name": "main"}]
    containers = template.container_set.get("containers", [])
    return shaped(containers, list[Fields], f"{path}.containerSet.containers")


def _needs(task: _Call) -> set[str]:
    """With `||`, it may start while any one of them still runs."""
    named = set(re.findall(r"(?<![\w.-])[\w-]+", task.depends))
    return {*task.dependencies, *(() if "||" in task.depends and len(named) > 1 else named)}


def _resolved(pod: Pod) -> Pod:
    """Less the CPU and host memory that only a run will give a number for."""
    for container, _ in pod.containers():
        for asked in (container.resources.limits, container.resources.requests):
            for key in [each for each in ("cpu", "memory") if "{{" in str(asked.get(each))]:
                del asked[key]
    return pod
