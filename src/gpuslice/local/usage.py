"""What each live run holds, as the host sees it."""

from msgspec import Struct

from gpuslice.core.units import mib_up
from gpuslice.hardware import nvml
from gpuslice.limiter.usage import Source, read_usage
from gpuslice.local.state import State


class RunUsage(Struct):
    """The field names are public."""

    owner: str
    card: int
    limit_mib: int | None
    used_mib: int | None  # None if NVML does not show all of the run's processes to us
    managed_mib: int
    compute: int
    source: Source | None


def run_usages(state: State) -> list[RunUsage]:
    with nvml.session(), state.locked():
        runs = state.runs()
        listed = {reading.card.uuid: reading.process_bytes for reading in nvml.read_cards()}
    usages = []
    for run in runs:
        told = read_usage(state.folder / run.key / "usage", run.record.grants)
        for grant in run.record.grants:
            managed, source = told[grant.uuid].managed_bytes, told[grant.uuid].source
            device = sum(listed.get(grant.uuid, {}).get(pid, 0) for pid in run.pids)
            shown = grant.uuid in listed and (device or source is not Source.ESTIMATE)
            usages.append(
                RunUsage(
                    owner=run.record.owner,
                    card=grant.index,
                    limit_mib=grant.memory_mib,
                    used_mib=mib_up(device + managed) if shown and 0 not in run.pids else None,
                    managed_mib=mib_up(managed),
                    compute=grant.compute,
                    source=source,
                )
            )
    return usages
