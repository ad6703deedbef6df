"""Which steps of an Argo workflow need room at once."""

import json

import pytest

from tests.cluster import dra
from tests.conftest import assert_one_clear_error
from tests.offline.workloads.samples import obj, plan, run, shares
from tests.offline.workloads.test_kinds import mib

KIND = "argoproj.io/Workflow"
PATCH = """containers:
- name: main
  resources:
    limits:
      cpu: {{tasks.size.outputs.result}}
      gpuslice.io/memory: "{{inputs.parameters.size}}"
"""


def step(name, size=0, kind="container", **fields):
    return {"name": name, kind: {"image": "i", "resources": mib(size) if size else {}}, **fields}


def call(template, name="", **fields):
    return {"name": name or template, "template": template, **fields}


def workflow(main, *templates, **spec):
    steps = [step("cpu"), step("small", 1000), step("large", 3000, "script"), *templates]
    return obj(
        KIND, {"entrypoint": "main", "templates": [{"name": "main", **main}, *steps], **spec}
    )


def sizes(*documents):
    report = plan(*documents)
    assert report["unread"] == []
    return sorted(size for size in shares(report).values() if size)


@pytest.mark.parametrize(
    ("main", "expected"),
    [
        ({"steps": [[call("cpu")], [call("small")], [call("large")]]}, [3000]),
        ({"steps": [[call("small"), call("large")]]}, [1000, 3000]),
        ({"steps": [[call("small", withItems=[1, 2, 3])], [call("large")]]}, [1000, 1000, 3000]),
        ({"steps": [[call("small", withSequence={"count": "4"})]]}, [1000] * 4),
        ({"steps": [[call("small", withSequence={"start": 5, "end": 3})]]}, [1000] * 3),
        ({"steps": [[call("small", withParam="[1, 2]")]]}, [1000] * 2),
        (
            {"steps": [[call("small", withItems=[1, 2, 3]), call("large")]], "parallelism": 2},
            [1000, 3000],
        ),
        ({"steps": [[call("small")], [call("main")]]}, [1000]),
        ({"steps": [[call("server")], [call("large")]]}, [500, 3000]),
        ({"steps": [[{"name": "x", "inline": step("", 700)}]]}, [700]),
        ({"dag": {"tasks": [call("small"), call("large", dependencies=["small"])]}}, [3000]),
        (
            {
                "dag": {
                    "tasks": [call("small"), call("cpu"), call("large", depends="cpu.Succeeded")]
                }
            },
            [1000, 3000],
        ),
        (
            {
                "dag": {
                    "tasks": [
                        call("small"),
                        call("cpu", depends="small"),
                        call("large", depends="cpu"),
                    ]
                }
            },
            [3000],
        ),
        (
            {"dag": {"tasks": [call("small"), call("cpu"), call("large", depends="cpu || small")]}},
            [1000, 3000],
        ),
    ],
)
def test_steps_that_follow_each_other_share_their_room(main, expected):
    assert sizes(workflow(main, step("server", 500, daemon=True))) == expected


def test_a_step_that_could_not_have_anothers_card_is_planned_too():
    picky = step("picky", 500, metadata={"annotations": {"gpuslice.io/models": "H100"}})
    report = plan(workflow({"steps": [[call("large")], [call("picky")]]}, picky))
    assert shares(report) == {"w-large-0": 3000, "w-picky-0": "waiting"}
    assert "the most pods that its steps may need at once" in report["notes"]


def test_a_pod_has_its_container_set_and_sidecars():
    containers = [{"name": name, "resources": mib(1000)} for name in "ab"]
    main = {"containerSet": {"containers": containers}}
    main["sidecars"] = [{"name": "c", "resources": mib(500)}]
    assert sizes(workflow(main)) == [2500]


def test_a_patch_has_its_parameters_filled_in_and_wins_over_the_container():
    patched = step("p", 100, podSpecPatch=PATCH, inputs={"parameters": [{"name": "size"}]})
    arguments = {"parameters": [{"name": "size", "value": "{{item.size}}"}]}
    items = json.dumps([{"size": "1500Mi"}, {"size": "2500Mi"}])
    main = {"steps": [[call("p", arguments=arguments, withParam="{{workflow.parameters.all}}")]]}
    given = {"parameters": [{"name": "all", "value": items}]}
    assert sizes(workflow(main, patched, arguments=given)) == [1500, 2500]


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        (PATCH, "is not a quantity"),
        (PATCH.replace("limits", "limit"), "resources.limit, where nothing reads it"),
        (PATCH + "  {{", "which is text"),
    ],
)
def test_a_patch_whose_request_is_not_understood_is_named(patch, words):
    report = plan(workflow(step("main", podSpecPatch=patch)))
    assert report["exit"] == 1
    assert words in json.dumps([report["pods"], report["unread"]])


def test_a_template_in_another_object_is_planned_once_where_it_is_called():
    library = workflow({"steps": [[call("large")]]}) | {"kind": "WorkflowTemplate"}
    caller = {"steps": [[{"name": "x", "templateRef": {"name": "w", "template": "small"}}]]}
    assert sizes(library) == [3000]
    assert sizes(library, obj(KIND, {"workflowTemplateRef": {"name": "w"}}, "run")) == [3000]
    assert sizes(library, workflow(caller)) == [1000]
    assert "the WorkflowTemplate w is not in the files" in plan(workflow(caller))["notes"]


def test_a_workflow_that_multiplies_its_steps_is_refused():
    levels = [{"name": f"t{n}", "steps": [[call(f"t{n + 1}", c) for c in "ab"]]} for n in range(40)]
    assert_one_clear_error(run(workflow({"steps": [[call("t0")]]}, *levels)), "5000 steps")


def test_a_step_has_the_workflows_claims_unless_it_lists_its_own():
    def listing(name):
        return {"resourceClaims": [{"name": "c", "resourceClaimTemplateName": name}]}

    uses = {"container": {"resources": {"claims": [{"name": "c"}]}}}
    steps = [{"name": "shared", **uses}, {"name": "own", **uses, **listing("large")}]
    main = {"steps": [[call("shared"), call("own")]]}
    claims = [dra.template("small", dra.request(1000)), dra.template("large", dra.request(2000))]
    assert sizes(workflow(main, *steps, **listing("small")), *claims) == [1000, 2000]
