"""Driver 615's own limits, in real cgroups and with a stand-in for the controller."""

import pynvml

from testbed.host import wait_for
from tests.native.support.process import OUT_OF_MEMORY

R615 = "615.20.01"
NO_LIMIT = pynvml.NVML_DEVICE_MEMORY_LIMIT_MAX
MIB = 1 << 20


def limits_of(machine, container):
    return machine.host(f"cgroup_limits({str(container.cgroup)!r})")


def bypassing(container):
    process = container.start()
    assert process("bypass_limiter() or retain()") > 0
    return process


def test_the_limit_holds_from_the_first_instruction_and_is_reset_when_the_pod_ends(on):
    machine = on(R615)
    container = machine.container(1000)
    process = bypassing(container)
    assert process("alloc(588 * MIB), alloc(586 * MIB) > 0") == (OUT_OF_MEMORY, True)
    assert limits_of(machine, container) == (0, 1000 * MIB, 1000 * MIB)
    container.end()
    wait_for(lambda: limits_of(machine, container) == (0, NO_LIMIT, 0), "the reset", 20)


def test_a_limit_that_is_set_late_misses_what_is_there_and_the_limiter_does_not(on):
    machine = on(R615)
    machine.sets_driver_limits = False
    container = machine.container(2000)
    early = bypassing(container)
    assert early("alloc(500 * MIB)") > 0
    assert limits_of(machine, container) == pynvml.NVML_ERROR_NOT_SUPPORTED
    machine.set_driver_limits(container)
    assert container.start_with_context()("info()") == (1328, 2000)
    assert limits_of(machine, container) == (0, 2000 * MIB, 414 * MIB)


def test_the_simulated_driver_keeps_to_the_real_ones_rules(on, bench):
    machine = on(R615)
    container = machine.container(1000)
    bypassing(container)
    pod = str(container.cgroup.parent)
    root = str(machine.cgroup.parent)
    for without_controller in (root, str(container.cgroup)):
        found = machine.host(f"set_cgroup_limits({without_controller!r}, 0, 500 * MIB)")
        assert found == pynvml.NVML_ERROR_NOT_SUPPORTED
    inside = bench.start(bench.bare(), machine.with_controller())
    assert inside(f"set_cgroup_limits({pod!r}, 0, 400 * MIB)") == pynvml.NVML_ERROR_INVALID_ARGUMENT
    assert inside(f"set_cgroup_limits({pod!r}, 9000 * MIB, 9000 * MIB)") == 0
    machine.stop_setter()  # or it may reset the limit before the cgroup is gone
    machine.remove(container)
    assert machine.host("retain() and alloc(7000 * MIB), alloc(6000 * MIB) > 0") == (
        OUT_OF_MEMORY,
        True,
    )
