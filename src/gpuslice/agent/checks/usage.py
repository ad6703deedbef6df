"""Where a container's limiter will get its usage from. docs/limiter.md has the sources."""

from collections.abc import Iterator
from pathlib import PurePath

from gpuslice.agent.checks.findings import Check, Finding
from gpuslice.agent.checks.host import Host
from gpuslice.limiter.usage import FIRST_DRIVER_WITH_CGROUP_LIMITS

USAGE = Check("usage-source")

FIRST_DRIVER_WITH_OWN_PIDS = 565
UPGRADE_DRIVER = f"Upgrade the driver to {FIRST_DRIVER_WITH_OWN_PIDS} or later."
NO_DRIVER = USAGE.unknown("The driver's version is not known.", "Mend the driver first.")


def check_container_usage(host: Host, driver: int) -> Iterator[Finding]:
    if not driver:
        yield NO_DRIVER
    elif driver < FIRST_DRIVER_WITH_OWN_PIDS:
        yield USAGE.warning(
            f"Driver {driver} gives the source `agent`: exact but slower, and an estimate while "
            "the agent is down.",
            UPGRADE_DRIVER,
        )
    elif driver >= FIRST_DRIVER_WITH_CGROUP_LIMITS and host.exists(
        PurePath("/sys/fs/cgroup/cgroup.controllers")
    ):
        yield USAGE.ok(
            f"Driver {driver} with cgroup v2 gives the exact source `cgroup`, or `process-list`."
        )
    else:
        yield USAGE.ok(f"Driver {driver} gives the exact source `process-list`.")
