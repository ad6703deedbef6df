"""Helm's output gives the chart's objects, whatever Helm prints around them."""

import json
import subprocess

import pytest

from gpuslice.core.model.errors import InputError
from testbed import tools


def pod(name):
    return f"---\n# Source: c/{name}.yaml\napiVersion: v1\nkind: Pod\nmetadata:\n  name: {name}\n"


PULLED = "Pulled: charts.example/c:1.0\nDigest: sha256:00ff\n"
HEADER = "NAME: r\nLAST DEPLOYED: Thu Jan  1 00:00:00 2026\nNAMESPACE: default\nREVISION: 1\n"
VALUES = "USER-SUPPLIED VALUES:\n{}\n\nCOMPUTED VALUES:\nkind: Pod\nscript: |\n  MANIFEST:\n\n"
BODY = f"HOOKS:\n{pod('hook')}MANIFEST:\n{pod('main')}\n"
NOTES = "NOTES:\nTry: this: one\n---\nkind: Pod\nerror: is harmless\nError: too\nMANIFEST:\n"
RELEASE = {"info": {}, "manifest": pod("main"), "hooks": [{"manifest": pod("hook")}]}
OUTPUTS = {
    "template": PULLED + pod("main") + pod("hook"),
    "dry run": PULLED + HEADER + BODY + NOTES,
    "debug": 'install.go:1: [debug] Original chart version: ""\n' + HEADER + VALUES + BODY + NOTES,
    "long log": 'level=DEBUG msg="a" path=/b\n' * 1000 + HEADER + BODY,
    "upgrade": 'Release "r" has been upgraded. Happy Helming!\n' + HEADER + BODY,
    "windows": (HEADER + VALUES + BODY + NOTES).replace("\n", "\r\n"),
    "copied from a terminal": (HEADER + VALUES + BODY + NOTES).replace("\n", "  \n"),
    "two runs": f"{HEADER}HOOKS:\n{pod('hook')}{NOTES}{PULLED}{HEADER}MANIFEST:\n{pod('main')}",
    "then a template": f"{HEADER}MANIFEST:\n{pod('main')}{NOTES}{pod('hook')}",
    "json": PULLED + json.dumps(RELEASE),
}


def names(found):
    return [each["metadata"]["name"] for each in found]


@pytest.mark.parametrize("way", OUTPUTS)
def test_the_manifests_and_then_the_hooks(documents, way):
    assert names(documents(OUTPUTS[way])) == ["main", "hook"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (pod("main") + "Error: YAML parse error on c/a.yaml\n", "Helm said 'Error: YAML parse"),
        ("Error: release: not found\n", "Helm said"),
        (HEADER + NOTES, "no MANIFEST; add --dry-run"),
        (f"{HEADER}MANIFEST:\n{pod('main')}  name: again\n", "line 12: `name` is there twice"),
    ],
)
def test_what_is_wrong_is_named(documents, text, words):
    with pytest.raises(InputError, match=words):
        documents(text)


@pytest.mark.skipif(bool(tools.missing()), reason="helm is not installed")
def test_the_real_helms_template(documents, tmp_path):
    (tmp_path / "c/templates").mkdir(parents=True)
    (tmp_path / "c/Chart.yaml").write_text("{apiVersion: v2, name: c, version: 1.0.0}")
    (tmp_path / "c/templates/a.yaml").write_text(pod("main"))
    (tmp_path / "c/templates/b.yaml").write_text(
        pod("hook") + "  annotations: {helm.sh/hook: test}"
    )
    command = [tools.program("helm"), "template", tmp_path / "c", "--debug"]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert names(documents(printed)) == ["main", "hook"]
