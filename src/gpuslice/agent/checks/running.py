"""Which of the host's processes are its kubelet, and the runtime which that one uses."""

from contextlib import suppress
from pathlib import PurePath

from gpuslice.agent.checks.containerd import is_ranchers, read_containerd
from gpuslice.agent.checks.crio import read_crio
from gpuslice.agent.checks.host import Garbled, Host, Process, Unreadable
from gpuslice.agent.checks.runtime import Runtime

_KUBELETS = ("kubelet", "k3s", "kubelite")
_BUILT_IN_HANDLERS = ("", "runc", "crun")
_READERS = {"containerd": read_containerd, "crio": read_crio}


def find_kubelet(host: Host, plugin_folder: PurePath) -> Process | None:
    with suppress(Unreadable):  # its socket is root's alone
        pid = host.listener(plugin_folder / "kubelet.sock")
        return host.process(pid) if pid else None
    return next((each for each in host.processes if each.name.startswith(_KUBELETS)), None)


def find_runtime(host: Host, kubelet: Process | None) -> Runtime:
    """The runtime that kubelet most likely uses. Docker or nested clusters may run others."""
    endpoint = (kubelet and kubelet.flag("container-runtime-endpoint")) or ""
    if "dockerd" in endpoint:
        raise Unreadable("kubelet uses Docker, whose settings gpuslice does not read")
    embedded = bool(kubelet and kubelet.name.startswith("k3s") and not endpoint)
    mounts = {each.link("ns/mnt") for each in (kubelet, host.process(1)) if each}

    def likelihood(process: Process) -> tuple[bool, ...]:
        return (
            kubelet is not None and process.link("ns/mnt") == kubelet.link("ns/mnt"),
            process.link("ns/mnt") in mounts,
            process.name in endpoint,
            endpoint.endswith(process.flag("address", "a") or "\0"),
            is_ranchers(process) == (embedded or "/k3s/" in endpoint),
        )

    running = [each for each in host.processes if each.name in _READERS]
    if not running:
        raise Unreadable("no containerd or CRI-O is among the processes that can be seen")
    process = max(running, key=likelihood)
    runtime = _READERS[process.name](host, process)
    if runtime.default_handler not in (*_BUILT_IN_HANDLERS, *runtime.handlers):
        raise Garbled(
            f"{runtime.config} and its drop-ins make {runtime.default_handler!r} the default "
            "runtime, but do not define it"
        )
    return runtime
