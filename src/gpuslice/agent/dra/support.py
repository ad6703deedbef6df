"""Whether this node can hand cards over by claim."""

from dataclasses import dataclass
from pathlib import PurePath

from gpuslice.agent.checks import running
from gpuslice.agent.checks.host import Host
from gpuslice.agent.checks.settings import NodeSettings
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.claims import API_VERSION, ROOT


@dataclass(frozen=True)
class Verdict:
    """On one condition. While it is not known, what the node has published stands."""

    met: bool | None
    why_not: str = ""


MET = Verdict(True)


def combined(verdicts: list[Verdict], published: bool) -> tuple[bool, str]:
    """The inventory's `claims` and `no_claims`. A restart proves nothing, so it changes neither."""
    against = [each for each in verdicts if each.met is False]
    against += [each for each in verdicts if each.met is None and not published]
    return (False, against[0].why_not) if against else (True, "")


async def of_api(api: Api) -> Verdict:
    try:
        await api.get(ROOT, dict)
    except ApiError as error:
        if error.status == 404:
            return Verdict(False, f"the API server does not serve {API_VERSION}")
        return Verdict(None, f"the API server has not said whether it serves {API_VERSION}")
    return MET


def of_runtime(settings: NodeSettings) -> Verdict:
    """A runtime without CDI would start the container all the same, with no card. It blocks."""
    host, ours = Host(settings.host_root), settings.cdi_dirs[-1]
    try:
        runtime = running.find_runtime(host, running.find_kubelet(host, settings.plugin_folder))
        is_read = host.locate(ours) in (host.locate(PurePath(each)) for each in runtime.cdi_dirs)
    except Exception as error:  # nothing in the host's files may stop the agent
        return Verdict(None, f"it is not known whether the runtime has CDI: {error}")
    if runtime.cdi is None:
        return Verdict(None, f"it is not known whether CDI is on; set {runtime.cdi_setting}")
    if not runtime.cdi:
        return Verdict(False, f"CDI is off in {runtime.name}; set {runtime.cdi_setting}")
    if not is_read:
        return Verdict(False, f"{runtime.name} reads no CDI specs from {ours}; see --cdi-dir")
    return MET
