"""All checks of one Kubernetes node."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from msgspec.structs import replace

from gpuslice.agent.checks import cdi, kubelet, nvidia_runtime, running, usage
from gpuslice.agent.checks.findings import Check, Finding, NodeFindings
from gpuslice.agent.checks.host import Garbled, Host, Process, Unreadable
from gpuslice.agent.checks.runtime import Runtime
from gpuslice.agent.checks.settings import NodeSettings

log = logging.getLogger(__name__)

RUNTIME = Check("runtime")
AS_ROOT = (
    "Run it as root. A pod needs hostPID, and the host's files at --host-root "
    "(GPUSLICE_HOST_ROOT), such as /proc/1/root."
)
# They travel on every heartbeat.
_MOST_FINDINGS = 12
_MOST_TEXT = 600


def node_findings(settings: NodeSettings) -> NodeFindings:
    """Runs every check of the node. It only reads and never raises, but it blocks on files."""
    host, kind = Host(settings.host_root), settings.cdi_kind

    @cache
    def its_kubelet() -> Process | None:
        return running.find_kubelet(host, settings.plugin_folder)

    @cache
    def runtime() -> Runtime:
        return running.find_runtime(host, its_kubelet())

    def handover() -> Iterable[Finding]:
        if settings.by_devices:
            return ()
        if kind is None:
            return nvidia_runtime.check_env_handover(host, runtime())
        return cdi.check_cdi_handover(host, runtime(), settings)

    def specs() -> Iterable[Finding]:
        try:
            folders = runtime().cdi_dirs
        except (Unreadable, Garbled):
            folders = tuple(map(str, settings.cdi_dirs))
        return cdi.check_specs(host, folders, kind, settings.cards) if kind else ()

    checks: dict[Check, Callable[[], Iterable[Finding]]] = {
        usage.USAGE: lambda: usage.check_container_usage(host, settings.driver),
        RUNTIME: lambda: [RUNTIME.ok(f"{runtime().name}, set up by {runtime().config}.")],
        nvidia_runtime.HANDOVER: handover,
        cdi.SPEC: specs,
        kubelet.POLICY: lambda: kubelet.check_policy(host, its_kubelet(), settings),
        kubelet.PLUGINS: lambda: kubelet.check_plugins(host, settings.plugin_folder),
        nvidia_runtime.ISOLATION: lambda: nvidia_runtime.check_isolation(
            host, runtime(), by_cdi=kind is not None or settings.by_devices
        ),
    }
    found = [each for check, run in checks.items() for each in _attempt(check, run)]
    return NodeFindings(
        handover="cdi" if kind else "devices" if settings.by_devices else "env",
        findings=tuple(
            replace(each, found=_bounded(each.found), fix=each.fix and _bounded(each.fix))
            for each in found[:_MOST_FINDINGS]
        ),
    )


def _attempt(check: Check, run: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from run()
    except Unreadable as error:
        yield check.unknown(f"Not checked: {error}.", AS_ROOT)
    except Garbled as error:
        yield check.unknown(f"Not checked: {error}.", "Correct that file.")
    except Exception as error:  # nothing in the host's files may stop the agent
        log.debug("the check %s failed", check.name, exc_info=True)
        yield check.unknown(f"The check failed: {error!r}.", "Report this to gpuslice.")


def _bounded(text: str) -> str:
    """The text, cut short and in plain printable ASCII, since a file's name may be any bytes."""
    text = "".join(char if " " <= char <= "~" and char != "\\" else "?" for char in text)
    return text if len(text) <= _MOST_TEXT else f"{text[: _MOST_TEXT - 3]}..."
