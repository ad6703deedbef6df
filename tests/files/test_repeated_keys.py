"""A repeated key or column is named with its line, since one of its values would be lost."""

import json

import pytest
import yaml

from gpuslice.catalog.rows import read_rows
from gpuslice.core.model.errors import InputError
from tests.conftest import assert_one_clear_error, in_process

ITEMS = [
    {"kind": "Pod", "metadata": {"name": f"p{n}", "labels": {f"l{n}": "a"}}, f"x{n}": {"k": None}}
    for n in range(3)
]
LIST = {"apiVersion": "v1", "items": ITEMS, "kind": "List"}


def as_json(document):
    return json.dumps(document, indent=1) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        as_json(LIST),
        as_json(ITEMS),
        "$ kubectl get\n" + "".join(map(as_json, [ITEMS[0], LIST])),
        "$ kubectl get\n" + yaml.dump(LIST),
        yaml.dump_all(ITEMS),
    ],
    ids=["list", "array", "stream", "yaml list", "yaml stream"],
)
def test_any_key_of_a_file_written_twice(documents, text):
    assert documents(text)
    lines = text.splitlines(keepends=True)
    keyed = [(at, line) for at, line in enumerate(lines) if ":" in line]
    assert len(keyed) > 20
    for at, line in keyed:
        key = line.partition(":")[0]
        name, comma = key.strip(' -"'), "," if '"' in key else ""
        first, second = f"{key}: null{comma}\n", line.replace("- ", "  ", 1)
        with pytest.raises(InputError, match=f"^f: line {at + 2}: `{name}` is there"):
            documents("".join([*lines[:at], first, second, *lines[at + 1 :]]))


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('{"a": 1, "\\u0061": 2}', "a"),
        ('{"a": 1, a: 2}', "a"),
        ("m: {1: a, '1': b}", "1"),
        ("m: {<<: {b: 1}, a: 1, a: 2}", "a"),
        ("items: [{kind: A, x: %s}, {a: 1, a: 1}]" % ("x" * 300_000), "a"),
    ],
    ids=lambda text: text[:20],
)
def test_keys_that_are_the_same_once_read(documents, text, key):
    with pytest.raises(InputError, match=f"line 1: `{key}` is there twice"):
        documents(text)


def test_a_merged_key_may_be_overridden(documents):
    (found,) = documents("a: &a {k: 1, l: 2, m: 3}\nb: {<<: *a, k: 4, m: null}\n")
    assert found["b"] == {"k": 4, "l": 2}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("nodes:\n- name: a\n  cards:\n  - model: L4\n    model: T4\n", "line 5: `model`"),
        ("\nname, memory.total, name\nL4, 23034, T4\n", "line 2: the column name"),
        ("name, memory.total, memory.total [MiB]\nL4, 1, 2\n", "the column memory.total is"),
    ],
)
def test_a_cluster_file_with_one_is_refused(text, words):
    assert_one_clear_error(in_process("plan", "--cluster", "-", stdin=text), words)


def test_a_price_file_with_one_is_refused():
    with pytest.raises(InputError, match="line 1: the column price is there twice"):
        read_rows("InstanceType,AcceleratorName,Price,Price\na,L4,1,2\n", ())
