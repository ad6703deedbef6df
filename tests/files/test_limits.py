"""A large file of something else is refused early, and a large List is not."""

import json

import pytest
import yaml
from msgspec import Raw

from benchmarks.reading.odd_files import SHAPES
from benchmarks.support import dumps
from gpuslice.core.model.errors import InputError
from gpuslice.files.documents import fields_of, parse_documents
from gpuslice.files.parsers import json_documents, yaml_documents
from tests.conftest import CHECKOUT, assert_one_clear_error, in_process


@pytest.fixture
def low_limit(monkeypatch):
    for module in (json_documents, yaml_documents):
        monkeypatch.setattr(module, "MOST_VALUES", 1000)


@pytest.mark.parametrize("shape", SHAPES)
def test_reading_stops_at_the_limit(low_limit, shape):
    start, part, end = SHAPES[shape]
    text = start + part * 5000 + end
    if not shape.startswith("JSON"):
        text = start + part * 5000 + "\n@ a reader that got here would say so"
    for files in (["-"], [CHECKOUT / "examples/cluster.yaml", "-"]):
        done = in_process("plan", "--cluster", *files, stdin=text)
        assert_one_clear_error(done, "has more than 1000000 values")


def test_the_real_limit():
    with pytest.raises(InputError, match="has more than 1000000 values"):
        parse_documents(b"- 1\n" * 7_500_000, "f")


@pytest.mark.parametrize("dump", [json.dumps, yaml.dump])
def test_the_limit_is_for_each_object(low_limit, documents, dump):
    def listed(size, count):
        return dump({"items": [{"kind": "A", "v": ["long enough"] * size} for _ in range(count)]})

    assert len(documents(listed(900, 3))[0]["items"]) == 3
    with pytest.raises(InputError, match="has more than"):
        documents(listed(1100, 1))


@pytest.mark.parametrize("dump", [json.dumps, yaml.dump])
def test_the_limit_is_for_each_node_of_a_cluster_file(low_limit, documents, dump):
    def cluster(cards, nodes):
        each = (
            {"name": f"n{n}", "cards": [{"model": "NVIDIA L4"} for _ in range(cards)]}
            for n in range(nodes)
        )
        return {"version": 1, "nodes": list(each)}

    assert documents(dump(cluster(8, 200))) == [cluster(8, 200)]
    with pytest.raises(InputError, match="has more than"):
        documents(dump(cluster(1100, 1)))


def test_a_stream_of_objects_may_pass_it(low_limit, documents):
    assert len(documents("---\nkind: A\n" * 2000)) == 2000


def test_a_dump_with_an_ampersand_is_still_kept_as_text(tmp_path):
    dumps.write_yaml(tmp_path / "dump", 20)
    text = (tmp_path / "dump").read_bytes().replace(b"value-3", b"copy &base *base", 1)
    (found,) = parse_documents(text, "f")
    assert {type(item) for item in found["items"]} == {Raw}
    assert "copy &base *base" in str(fields_of(found["items"][20], "f"))
