"""Files as people save them give the clean file's result, or a message that names the cause."""

import json
import os
import subprocess

import pytest
import yaml

from benchmarks.support import dumps
from gpuslice.core.model.errors import InputError
from gpuslice.files import reading, trees
from gpuslice.kube.kubeconfig import current_context
from gpuslice.offline.manifests import read_pods
from gpuslice.offline.saved.reading import read_cluster
from tests.builders import deployment, manifest
from tests.conftest import CHECKOUT, GPUSLICE, assert_one_clear_error
from tests.offline.test_plan import CSV, XML

DUMP = yaml.safe_load((CHECKOUT / "examples/hami-dump.yaml").read_text())
NODES, PODS = ({**DUMP, "items": items} for items in (DUMP["items"][:1], DUMP["items"][1:]))
AS_JSON, AS_YAML = json.dumps(DUMP, indent=4) + "\n", yaml.dump(DUMP)
MANIFESTS = (CHECKOUT / "examples/pods.yaml").read_text()
CLEAN = {
    "json": AS_JSON,
    "yaml": AS_YAML,
    "ours": (CHECKOUT / "examples/cluster.yaml").read_text(),
    "xml": XML,
    "csv": CSV,
    "pods": MANIFESTS,
}
KLOG = "E1225 10:00:00.000000   12345 memcache.go:287] couldn't get resource list: {x}\n"
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: b"\xfe\xff" + text.encode("utf-16-be"),
    "no mark": lambda text: text.encode("utf-16-le"),
    "prompt": lambda text: f"me@box:~$ cat it\n{text}me@box:~$ \n",
    "bracket prompt": lambda text: f"[root@box ~]# cat it\n{text}[root@box ~]# ",
    "ps prompt": lambda text: f"PS C:\\Users\\me> cat it\r\n{text}PS C:\\Users\\me> ",
    "warnings": lambda text: f"Warning: v1 is old\n{KLOG}\n{text}Warning: v1 is old\n",
    "ssh": lambda text: (
        f"bash: warning: setlocale: no\n{text}me@box:~$ exit\nlogout\n"
        "Connection to box closed.\n\u279c  ~ \n"
    ),
    "fenced": lambda text: f"```\n{text}```\n",
}


def result(file, content, pods=False):
    if pods:
        return read_pods(file(content)).pods
    cluster = read_cluster([file(content)])
    return cluster.nodes, cluster.bookings


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("kind", CLEAN)
def test_each_format_saved_each_way(file, kind, way):
    clean = result(file, CLEAN[kind], kind == "pods")
    assert clean
    assert result(file, SAVED[way](CLEAN[kind]), kind == "pods") == clean


OTHER_KINDS = [
    {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}, "spec": {"containers": 1}},
    {"apiVersion": "longhorn.io/v1beta2", "kind": "Node", "metadata": {"name": "gpu-1"}},
    {"apiVersion": "example.com/v1", "kind": "AllowList", "items": ["a"]},
]
MIXED = {**DUMP, "items": OTHER_KINDS + DUMP["items"]}


@pytest.mark.parametrize(
    "content",
    [
        f"---\n# nothing\n---\n{AS_YAML}---\n---\nnull\n...\n",
        yaml.dump_all([*OTHER_KINDS, PODS, None, NODES]),
        json.dumps(MIXED),
        json.dumps(DUMP["items"]),
        json.dumps(NODES) + json.dumps(PODS),
        f"$ kubectl get no\n{json.dumps(NODES, indent=1)}\n$ kubectl get po\n{json.dumps(PODS)}\n",
        "\n".join(map(json.dumps, DUMP["items"])),
        AS_JSON.replace('"name": "train"', '"labels": null, "name": "train"'),
        AS_JSON.replace('"kind": "List"', "kind: List"),
        f"nohup: ignoring input\n\ufeff{json.dumps(NODES)}\n\ufeff{json.dumps(PODS)}",
        "metadata:\n  resourceVersion: x\n" + AS_YAML,
        ".list: &list List\n" + AS_YAML.replace("kind: List", "kind: *list"),
    ],
    ids=lambda content: content[:12],
)
def test_dumps_put_together_in_other_ways(file, content):
    assert result(file, content) == result(file, AS_JSON)


@pytest.mark.parametrize(
    "content",
    [
        "memory.used, memory.total, name\n1448, 15360, Tesla T4\n[N/A], [N/A], NVIDIA GB10\n",
        "name, memory.total [MiB], memory.free [MiB]\nTesla T4, 15360, 13912\n"
        "NVIDIA GB10, N/A, N/A",
        '"name, memory.total, memory.used"\n"Tesla T4, 15360, 1448"\n"NVIDIA GB10, N/A, N/A"\n',
        'sep=;\n"memory.total [MiB]";"name";"memory.used [MiB]"\n"15360 MiB";"Tesla T4";1448 MiB\n'
        "[N/A];NVIDIA GB10;[N/A]\n;;\n",
    ],
)
def test_csv_with_or_without_units_in_any_order(file, content):
    (found,) = read_cluster([file(content)]).nodes.values()
    facts = [(card.model, card.total_mib, card.bookable_mib) for card in found.cards]
    assert facts == [("Tesla T4", 15360, 13912), ("NVIDIA GB10", None, None)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (AS_JSON[:-200], r"line \d+: not valid JSON: it is cut off"),
        (AS_JSON.replace('"gpu-1",', '"gpu-1"]', 1), "line 8: not valid JSON"),
        (AS_JSON + "and so on\n", r"line \d+: not valid JSON"),
        (AS_YAML.replace("kind: List\n", ""), "may be cut off"),
        (yaml.dump(NODES) + yaml.dump(PODS), "`apiVersion` is there twice; put ---"),
        (AS_JSON + "Error from server (Forbidden): pods is forbidden\n", "pods is forbidden"),
        (AS_JSON.replace('"Pod"', '"pod"'), r"items\[1\]: the kind is 'pod'; write Pod"),
        (AS_JSON.replace('"Pod"', '"\uff30od"'), "write it in ASCII letters"),
        (AS_YAML.replace("name: gpu-1", "name:"), "no metadata.name"),
        (f"Kind: Pod\n---\n{AS_YAML}", "not a cluster file"),
        (AS_JSON + '{"kind": "Status", "message": "pods is forbidden"}', "pods is forbidden"),
        (json.dumps({**DUMP, "metadata": {"continue": "x"}}), "one page of a longer list"),
        ("error: You must be logged in to the server\n", "must be logged in"),
        ("NAME    STATUS   ROLES\nn1      Ready    <none>\n", "a table from kubectl"),
        ("Fri Dec 25\n+-----+\n| NVIDIA-SMI 580.65.06   Driver |\n", "save `nvidia-smi -q -x`"),
        ("0, Tesla T4, 15360 MiB\n", "has no header"),
        ("name, memory.used [MiB]\nTesla T4, 0 MiB\n", "no column memory.total"),
        ("name;memory.total [MiB]\nTesla T4;15.360\n", "'15.360', which is not a whole number"),
        (f"# Gr\xf6\xdfe\n{AS_YAML}".encode("cp1252"), "byte 4 .* save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_cannot_be_read_is_named(file, content, words):
    with pytest.raises(InputError, match=rf"^\S+input.txt: .*{words}"):
        read_cluster([file(content)])


@pytest.mark.parametrize("way", SAVED)
def test_a_kubeconfig_saved_each_way(file, monkeypatch, way):
    config = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": "http://cluster.invalid"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "users": [{"name": "u", "user": {"token": "made-up"}}],
    }
    monkeypatch.setenv("KUBECONFIG", str(file(SAVED[way](yaml.dump(config)))))
    assert current_context().cluster.server == "http://cluster.invalid"


def test_an_error_in_a_large_yaml_dump_has_its_line(file, tmp_path):
    dumps.write_yaml(tmp_path / "dump", 40)
    lines = (tmp_path / "dump").read_text().splitlines(keepends=True)
    for at in (len(lines) - 3, len(lines)):
        with pytest.raises(InputError, match=f"line {at + 2}, column"):
            read_cluster([file("".join(["$ kubectl\n", *lines[:at], "  a: b: c\n", *lines[at:]]))])


def test_a_large_yaml_list_with_anchors_is_read_whole(file):
    padding = [{"kind": "ConfigMap", "data": {"a": "x" * 300_000}}]
    first, *rest = DUMP["items"]
    items = [first, *padding, *rest, {"kind": "Service", "metadata": first["metadata"]}]
    text = yaml.dump({**DUMP, "items": items})
    assert "*id001" in text
    assert result(file, text) == result(file, AS_JSON)


def test_a_file_over_the_size_limit_is_refused_unread(file):
    os.truncate(sparse := file(""), reading.MOST_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 1024 MiB"):
        read_cluster([sparse])


def test_an_endless_pipe_is_refused():
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        command = [*GPUSLICE, "audit", "--cluster", "-"]
        done = subprocess.run(
            command, stdin=endless.stdout, capture_output=True, text=True, check=False
        )
        endless.kill()
    assert_one_clear_error(done, "larger than the limit")


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("dump", [json.dumps, yaml.dump])
def test_the_nesting_limit(file, dump):
    assert len(read_pods(file(dump({**manifest("p", 1), "extra": nested(95)}))).pods) == 1
    with pytest.raises(InputError, match="nested more than 100 levels"):
        read_pods(file(dump({**manifest("p", 1), "extra": nested(105)})))


def test_the_other_limits(file):
    many = [deployment(f"d{n}", 150_000, manifest("", 1)) for n in range(4)]
    with pytest.raises(InputError, match="more than 500000 replicas"):
        read_pods(file(yaml.dump_all(many)))
    cards = [{"model": "T4", "count": 1000}] * 1001
    with pytest.raises(InputError, match="more than 1000000 cards"):
        read_cluster([file({"nodes": [{"name": "a", "cards": cards}]})])
    for start, end in (("a: ", ""), ('{"a": "', '"}'), ("<a>", "</a>")):
        with pytest.raises(InputError, match="larger than 32 MiB"):
            read_cluster([file(start + "x" * trees.MOST_DOCUMENT_BYTES + end)])
    with pytest.raises(InputError, match="nested more than 100 levels"):
        read_cluster([file('{"kind": "List", "items": [{"a": ' + "[" * 100_000)])


def test_nvidia_smis_csv_below_a_long_banner_with_loose_quotes_and_saved_twice(file):
    saved = 'name, memory.total [MiB]\n"Tesla T4" , 15360 MiB\n'
    (found,) = read_cluster([file("Welcome\n" * 60 + saved)]).nodes.values()
    assert [(card.model, card.total_mib) for card in found.cards] == [("Tesla T4", 15360)]
    with pytest.raises(InputError, match=r"memory\.total"):
        read_cluster([file(saved + saved)])
