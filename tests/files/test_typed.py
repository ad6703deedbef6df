"""Sizes and column names as people type them."""

import pytest

from gpuslice.cli.options import size_mib
from gpuslice.core.model.errors import InputError
from gpuslice.offline.saved.reading import read_cluster
from gpuslice.offline.traces import nodes_from_list, read_trace
from tests.conftest import CHECKOUT, assert_one_clear_error, gpuslice

SIZES = {"8GiB": 8192, "8 gib": 8192, "8gi": 8192, "8Gi": 8192, "8000MiB": 8000, "1.5GiB": 1536}


@pytest.mark.parametrize(("text", "mib"), [*SIZES.items(), ("8G", 7630), ("1048576", 1), ("0", 0)])
def test_a_flags_size(text, mib):
    assert size_mib("--memory", text) == mib


@pytest.mark.parametrize(("text", "mib"), SIZES.items())
def test_a_cluster_files_size(tmp_path, text, mib):
    card = f"{{model: L4, memory: {text}, reserved: 434 MiB}}"
    (tmp_path / "c").write_text(f"nodes: [{{name: a, memory: {text}, cards: [{card}]}}]")
    node = read_cluster([tmp_path / "c"]).nodes["a"]
    assert (node.host_memory_mib, node.cards[0].bookable_mib) == (mib, mib - 434)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("8GB", "write 8Gi for powers of 1024, or 8G for"),
        ("8g", "write 8Gi for powers of 1024, or 8G for"),
        ("8000m", "write 8000Mi"),
        ("8000", "write 8000Mi"),
        ("-8GiB", "negative"),
    ],
)
def test_an_unclear_size_is_given_its_spelling(text, advice):
    with pytest.raises(InputError, match=f"^--memory: .*{advice}"):
        size_mib("--memory", text)


@pytest.mark.parametrize(
    "command",
    ["run --memory {} true", "show-gpus --min-memory {}", "agent --node-name a --headroom {}"],
)
def test_every_command_has_the_one_parser(command):
    # Only a parser that knows the unit finds that this is too small.
    assert_one_clear_error(gpuslice(*command.format("1KiB").split()), "1024 bytes")


@pytest.mark.parametrize(
    ("column", "meant"),
    [
        *((each, "gpu_memory_mib") for each in ("gpu_mem_mib", "gpu_memory (gib)", "vram_mb")),
        ("gpu_fraction", "gpu_milli"),
        ("gpu_cores", "gpu_compute"),
        ("gpu_type", "gpu_spec"),
        ("cpus", "cpu_milli"),
        ("ram_gb", "memory_mib"),
        ("submit_time", "creation_time"),
        ("duration", "deletion_time"),
        ("namespace", "team"),
    ],
)
def test_a_column_that_stands_for_a_missing_one_is_refused(tmp_path, caplog, column, meant):
    (path := tmp_path / "trace").write_text(f"num_gpu,{column}\n1,1\n")
    with pytest.raises(InputError, match=f"line 1: there is a column .*; is it {meant}"):
        read_trace(path, for_queue=True)
    path.write_text(f"num_gpu,{column},{meant}\n1,1,1\n")
    assert read_trace(path, for_queue=True)
    assert column in caplog.text


def test_a_header_in_words_is_read(tmp_path):
    (tmp_path / "trace").write_text("Num GPU,GPU-Memory-MiB\n1,4096\n")
    assert read_trace(tmp_path / "trace")[0].request.requests[0].memory_mib == 4096


def test_a_list_of_nodes_has_columns_of_its_own():
    with pytest.raises(InputError, match="is it model"):
        nodes_from_list("sn,gpu,gpu_model\na,1,T4\n", "nodes")


def test_other_columns_are_named_but_for_alibabas_own():
    trace = "name,num_gpu,qos,pod_phase,scheduled_time,owner,cost\na,1,LS,Running,0,me,3\n"
    flags = "--cluster", CHECKOUT / "examples/cluster.yaml", "--seeds", 1
    done = gpuslice("replay", "-", *flags, stdin=trace)
    assert done.returncode == 0
    assert "gpuslice: -: these columns are not read: 'owner', 'cost'\n" in done.stderr
