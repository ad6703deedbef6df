"""The limiter's files, as a container runtime finds them."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuslice.agent.container.edits import Containers
from gpuslice.agent.container.injection import ByVariable
from gpuslice.agent.grants.records import Record, RecordStore
from gpuslice.core.model.grants import Grant
from gpuslice.files import bounded_file
from gpuslice.files.stored import NewerFormat
from gpuslice.limiter import readings
from tests.builders import cards
from tests.conftest import leased

(CARD,) = cards(8000)
GRANT = Grant(container="main", uuid=CARD.uuid, index=0, memory_mib=1000)
RECORD = Record(uid="u", pod="default/p", grants=(GRANT,))

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount")


class Disk:
    def __init__(self, folder):
        self.state = folder / "state"
        self.store = RecordStore(self.state)
        self.files = self.store.files("u", "main")
        self.containers = Containers(self.state, folder / "kubelet", self.store, ByVariable())
        self.sources = [
            Path(each.host_path) for each in self.containers.describe(RECORD, "main", {}).mounts
        ]

    def prepare(self):
        self.containers.prepare(RECORD)


@pytest.fixture
def disk(tmp_path):
    made = Disk(tmp_path)
    yield made
    made.store.remove("u")
    assert str(tmp_path) not in Path("/proc/self/mounts").read_text()


@pytest.mark.parametrize(
    ("name", "content"), [("limits", b"gpuslice-limits 4\nnew\n"), ("readings", b"\2" + bytes(9))]
)
def test_a_newer_limiter_file_is_refused_and_left_untouched(disk, name, content):
    disk.prepare()
    path = getattr(disk.files, name)
    path.write_bytes(content)
    with pytest.raises(NewerFormat, match="upgrade gpuslice"):
        disk.prepare()
    if name == "readings":
        with pytest.raises(NewerFormat):
            readings.begin_round(path)
    assert path.read_bytes() == content


def test_whichever_file_a_wipe_has_reached_a_runtime_cannot_put_a_folder_in_its_place(disk):
    for source in disk.sources:
        disk.prepare()
        assert all(each.exists() for each in disk.sources)
        bounded_file.release(source.resolve())
        (shutil.rmtree if source.is_dir() else os.unlink)(source.resolve())
        with pytest.raises(FileExistsError):
            source.mkdir(parents=True, exist_ok=True)


def test_a_pod_that_an_earlier_release_admitted_finds_all_that_it_was_promised(disk):
    reserved = [disk.state / "libgpuslice.so", disk.state / "ld.so.preload"]
    reserved += [disk.state / f"pods/u/main.{kind}" for kind in ("limits", "usage", "readings")]
    for path in reserved:  # as a runtime does with those that are missing
        path.mkdir(parents=True)
    disk.prepare()
    assert all(path.is_file() for path in reserved)
    assert (disk.state / "pods/u/witness").is_char_device()


@as_root
def test_a_usage_file_cannot_fill_the_disk_also_after_a_reboot(disk):
    for _ in range(2):
        disk.prepare()
        disk.files.usage.write_bytes(b"1" * (2 << 20))
        disk.files.usage.chmod(0o600)  # as root in a container may
        disk.prepare()
        assert disk.files.usage.stat().st_size == 2 << 20
        with pytest.raises(OSError, match="No space left"):
            disk.files.usage.write_bytes(b"1" * (3 << 20))
        bounded_file.release(disk.files.usage)


def test_a_usage_file_that_a_running_container_has_is_not_covered(disk):
    disk.store.save(RECORD)
    disk.files.usage.write_bytes(b"in use")
    disk.files.usage.chmod(0o666)
    disk.prepare()
    assert disk.files.usage.read_bytes() == b"in use"


@as_root
def test_a_mount_that_outlives_a_wipe_and_its_pod_is_removed(disk):
    disk.prepare()
    shutil.rmtree(disk.state, ignore_errors=True)
    disk.store.remove_others({"u"})
    assert disk.files.usage.exists()
    disk.store.remove_others(set())
    assert not list(disk.store.folder.iterdir())


@pytest.mark.parametrize("kind", ["var_lib_t", "container_var_lib_t", "tmpfs_t"])
def test_under_selinux_every_mounted_file_is_labelled_for_containers(disk, monkeypatch, kind):
    """A stand-in, in which no file takes its folder's label."""
    labels, unset = {}, f"system_u:object_r:{kind}:s0\0".encode()
    monkeypatch.setattr("os.getxattr", lambda path, _: labels.get(path.resolve(), unset))
    monkeypatch.setattr("os.setxattr", lambda path, _, new: labels.update({path.resolve(): new}))
    disk.prepare()
    found = {labels.get(source.resolve()) for source in disk.sources}
    assert found == {b"system_u:object_r:container_file_t:s0"}


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EACCES, errno.EOPNOTSUPP])
def test_a_label_that_is_refused_is_told_and_stops_nothing(disk, monkeypatch, caplog, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("os.getxattr", lambda *_: b"system_u:object_r:local_t:s0")
    monkeypatch.setattr("os.setxattr", refuse)
    disk.prepare()
    assert all(source.exists() for source in disk.sources)
    assert os.strerror(code) in caplog.text


@as_root
def test_an_activity_file_can_neither_fill_the_disk_nor_keep_a_newcomer_out(disk):
    disk.prepare()
    neighbours = disk.store.neighbours
    with pytest.raises(OSError, match="No space left"):
        neighbours.activity("u", "main").write_bytes(bytes(200 << 20))
    neighbours.enter("newcomer", "main", (GRANT,))
    assert neighbours.activity("newcomer", "main").stat().st_blocks
    neighbours.activity("newcomer", "main").write_bytes(b"launching")
    neighbours.leave("newcomer")


def test_neighbours_learn_of_a_resized_share_and_of_a_pods_end(disk):
    def shares():
        return [each.suffix for each in disk.store.neighbours.folder.glob(f"*{CARD.uuid}*")]

    disk.prepare()
    assert shares() == [".0"]
    disk.containers.write_limits(replace(RECORD, grants=(replace(GRANT, compute=40),)))
    assert shares() == [".40"]
    disk.store.remove("u")
    assert shares() == []


def test_a_lease_on_an_activity_file_holds_up_neither_a_restart_nor_a_resize(disk):
    disk.prepare()
    with leased(disk.store.neighbours.activity("u", "main")):
        disk.prepare()
        disk.containers.write_limits(replace(RECORD, grants=(replace(GRANT, compute=40),)))
    assert len(list(disk.store.neighbours.folder.glob("*.40"))) == 1


def test_a_neighbour_cannot_look_up_a_containers_name(disk):
    first, second = (disk.store.neighbours.activity(uid, "vllm").name for uid in "uv")
    assert not set(first.split("-")) & set(second.split("-"))
