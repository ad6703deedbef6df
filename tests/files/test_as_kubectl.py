"""YAML means to us what it means to kubectl."""

import json
import subprocess

import pytest

from gpuslice.core.model.errors import InputError
from gpuslice.files.trees import without_nulls
from gpuslice.kube.kubeconfig import current_context
from gpuslice.offline.manifests import read_pods
from gpuslice.offline.saved.reading import read_cluster
from testbed import tools

HEAD = "apiVersion: example.com/v1\nkind: Thing\nmetadata: {name: a, labels: {a: b}}\n"
AS_JSON = '{"apiVersion": "example.com/v1", "kind": "Thing", "metadata": {"name": "a"}}'
TEXTS = [
    "=",
    "<<",
    "2026-01-01",
    "2026-13-45",
    "2026-01-01T00:00:00Z",
    "1:30",
    "1e400",
    "oN",
    "._5",
]
VALUES = {
    **{text: text for text in TEXTS},
    "1e3": 1000,
    "2.0": 2,
    "-.5": -0.5,
    "010": 8,
    "08": 8,
    "0o17": 15,
    "0X1f": 31,
    "1_0": 10,
    "y": True,
    "N": False,
    "Off": False,
    "'y'": "y",
    "!mine 12": "12",
    "! 12": "12",
    '!!int "12"': 12,
    "!!binary aGk=": "hi",
    "!mine [1]": [1],
    r'"it\'s \\"': "it's \\",
    "\t[a,\tb]\t# tabs": ["a", "b"],
    "[é, it's done:, b:]": ["é", "it's done:", "b:"],
    "[&a 1, &a 2, *a]": [1, 2, 2],
    "{1: a, on: b, 1.5: c, 2026-01-01: d}": {"1": "a", "true": "b", "1.5": "c", "2026-01-01": "d"},
    '{"<<": {a: 1}}': {"<<": {"a": 1}},
    "{<<: {a: 2}, a: 1}": {"a": 1},
    "{a: 1, <<: {a: 2}}": {"a": 2},
    "{<<: [{a: 1}, {a: 2, b: 2}], <<: {c: 3}}": {"a": 1, "b": 2, "c": 3},
    "{a: ~, b: [null, 1]}": {"b": [1]},
}
STREAMS = [
    f"--- # one\n{HEAD}---# two\n{HEAD}",
    f"---\n---\n{HEAD}...\n---\n# nothing\n---\t\n{HEAD}...\n",
    f"\ufeff{HEAD}---\n\ufeff{HEAD}".replace("\n", "\r\n"),
    AS_JSON + AS_JSON,
    f"{AS_JSON}\n---\n{HEAD}",
    f"{AS_JSON}\n{HEAD}",
    f"{HEAD}---\n{AS_JSON}",
]
ALL_VALUES = HEAD + "".join(f"v{at}: {text}\n" for at, text in enumerate(VALUES))


@pytest.mark.parametrize("text", VALUES)
def test_a_value(documents, text):
    (found,) = documents(f"{HEAD}v: {text}\n")
    assert json.dumps(found["v"], sort_keys=True) == json.dumps(VALUES[text], sort_keys=True)


@pytest.mark.parametrize("text", STREAMS)
def test_a_stream_of_two(documents, text):
    assert [each["kind"] for each in documents(text)] == ["Thing", "Thing"]


@pytest.mark.skipif(bool(tools.missing()), reason="kubectl is not installed")
def test_the_real_kubectl_agrees(documents, tmp_path):
    texts, command = (
        [ALL_VALUES, *STREAMS],
        ["label", "--local", "-o", "json", "--overwrite", "a=b"],
    )
    for at, text in enumerate(texts):
        (tmp_path / f"{at}.yaml").write_text(text)
        command += ["-f", tmp_path / f"{at}.yaml"]
    printed = subprocess.check_output([tools.program("kubectl"), *command], text=True)
    theirs = without_nulls(json.loads("[" + printed.replace("}\n{", "},{") + "]"))
    ours = [each for text in texts for each in documents(text)]
    assert [each | {"metadata": 0} for each in ours] == [each | {"metadata": 0} for each in theirs]


@pytest.mark.parametrize(
    "text",
    [
        '{"kind": "Deployment", "metadata": {"name": "d"}, "spec": {"replicas": 2.0, "template": '
        '{"spec": {"containers": [{"name": "c", "resources": null}], "tolerations": [null]}}}}',
        "kind: Deployment\nmetadata: {name: d, labels: }\nspec:\n  replicas: 2e0\n  template:\n"
        "    spec:\n      hostNetwork: y\n      tolerations:\n      -\n"
        "      containers: [{name: n}]\n",
    ],
)
def test_nulls_and_whole_floats_in_a_workload(tmp_path, text):
    (tmp_path / "pods").write_text(text)
    assert len(read_pods(tmp_path / "pods").pods) == 2


def test_a_cluster_files_names_are_text_as_written(tmp_path):
    names = ["n", "no", "010", "1e3", "2026-01-01"]
    nodes = "".join(f"- {{name: {name}, cards: [{{model: 4090}}]}}\n" for name in names)
    (tmp_path / "cluster").write_text(f"nodes:\n{nodes}")
    found = read_cluster([tmp_path / "cluster"]).nodes
    assert (list(found), found["n"].cards[0].model) == (names, "4090")


@pytest.mark.parametrize(
    ("field", "words"),
    [("{zone: y}", "got `bool`.*put it in quotes"), ("{{ .Values.zone }}", "line 3: .*helm templ")],
)
def test_what_kubectl_refuses_too_has_advice(tmp_path, field, words):
    (tmp_path / "pod").write_text(
        "kind: Pod\nmetadata: {name: p}\n"
        f"spec: {{containers: [{{name: c}}], nodeSelector: {field}}}"
    )
    with pytest.raises(InputError, match=words):
        read_pods(tmp_path / "pod")


def test_a_cluster_file_merges_as_yaml_does(tmp_path):
    (tmp_path / "cluster").write_text(
        "nodes:\n- name: &n n\n  cards:\n  - &card {model: *n, memory: 80Gi}\n"
        "  - {memory: 40Gi, <<: *card}\n"
    )
    cards = read_cluster([tmp_path / "cluster"]).nodes["n"].cards
    assert [(each.model, each.total_mib) for each in cards] == [("n", 81920), ("n", 40960)]


@pytest.mark.parametrize("form", ["{}", "{{{}}}"])
def test_the_last_of_a_kubeconfigs_repeated_keys_counts(tmp_path, monkeypatch, form):
    fields = [
        '"current-context": "old"',
        '"clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}]',
        '"contexts": [{"name": "new", "context": {"cluster": "c", "namespace": "team"}}]',
        '"current-context": "new"',
    ]
    (tmp_path / "config").write_text(form.format(("\n" if form == "{}" else ", ").join(fields)))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    assert current_context().namespace == "team"
