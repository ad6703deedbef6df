"""What a container's process can do without meaning to, and what the agent then sees."""

import re
from pathlib import Path

import pytest

from gpuslice.files import bounded_file
from tests.native.support.process import OUT_OF_MEMORY

R550, R570 = "550.54.15", "570.86.15"


@pytest.mark.parametrize("driver", [R550, R570])
def test_the_agent_names_each_process_that_is_on_a_card_without_the_limiter(on, driver):
    machine = on(driver)
    mixed, wiped = machine.container(2000), machine.container(2000)
    mixed.start_with_context(), wiped.start_with_context()
    bounded_file.release(wiped.files.usage)
    wiped.files.usage.unlink()
    # This one has used the limiter for NVML, so it has the library and the usage file.
    private, never_loaded = (
        mixed.start(),
        mixed.start("unshare", "--mount", "sh", "-c", 'umount /etc/ld.so.preload; exec "$0" "$@"'),
    )
    assert private("nvml() and bypass_limiter() or retain()") > 0
    assert never_loaded("retain()") > 0
    found = machine.unlimited()
    assert list(found) == [mixed.record.uid]
    pids = [int(re.fullmatch(r"'python.*' \(pid (\d+)\)", e)[1]) for e in found[mixed.record.uid]]
    assert sorted(pids) == sorted([private("os.getpid()"), never_loaded("os.getpid()")])


def test_the_limit_holds_in_a_nix_image(on, tmp_path):
    """This machine's loader stands in for Nix's, changed to read the same file and no other."""
    mapped = re.search(r"/\S+/ld-linux\S+", Path("/proc/self/maps").read_text())[0]
    loader, original = tmp_path / "ld.so", Path(mapped).read_bytes()
    assert b"/etc/ld.so.preload\0" in original
    loader.write_bytes(original.replace(b"/etc/ld.so.preload\0", b"/etc/ld.nx.preload\0"))
    loader.chmod(0o755)
    container = on(R570).container(1000)
    assert container.start(loader)("retain() and free(alloc(2000 * MIB))") == 0
    link = 'ln -s ld-nix.so.preload /etc/ld.nx.preload; exec "$0" "$@"'
    assert container.start("sh", "-c", link, loader)("retain() and alloc(2000 * MIB)") == (
        OUT_OF_MEMORY
    )
