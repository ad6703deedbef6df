"""Flags that several commands take."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpuslice.cli.output import Format
from gpuslice.core.model.errors import InputError

_NAME = r"[a-z0-9](?:[-a-z0-9.]*[a-z0-9])?"
_POD = rf"(?:(?:pods?|po)/|(?P<namespace>{_NAME})/)?(?P<name>{_NAME})"

ClusterFiles = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="A cluster file, nvidia-smi dump or kubectl dump; may be repeated. "
        "Default: the kubeconfig's cluster, or else this machine.",
    ),
]
Output = Annotated[Format, typer.Option("--output", "-o", help="How to print it.")]
Simulate = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Use simulated cards: a cluster file's first node."),
]
Dialects = Annotated[
    str,
    typer.Option(
        metavar="LIST",
        help="The other systems whose pods are served: none, or some of nvidia, hami, kai, "
        "tencent, aliyun, volcano and koordinator. all stands for the first five.",
    ),
]
# A plan changes nothing, and often tries a migration, so it needs no opting in.
EVERY_DIALECT = "all,volcano,koordinator"
NamespaceDialects = Annotated[
    list[str] | None,
    typer.Option(metavar="NAMESPACE=LIST", help="The same for one namespace; may be repeated."),
]
Handover = Literal["cdi", "env", "runtime-cdi", "devices"]
KubeletTopology = Literal["auto", "none", "best-effort", "restricted", "single-numa-node"]
HostRoot = Annotated[
    Path,
    typer.Option(
        metavar="DIR",
        envvar="GPUSLICE_HOST_ROOT",
        readable=False,
        help="Where a pod sees the host's files, for the checks that `gpuslice doctor` shows.",
    ),
]
Tolerate = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="A taint that every GPU pod tolerates; may be repeated."),
]
TakeFrom = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SCHEDULER",
        help="Take GPU pods and their gangs though they name this scheduler; may be repeated.",
    ),
]
AliyunUnit = Annotated[Literal["GiB", "MiB"], typer.Option(help="What aliyun.com/gpu-mem counts.")]
VolcanoFactor = Annotated[
    int, typer.Option(metavar="MIB", min=1, max=1024, help="What Volcano's memory limits count.")
]

GangDomains = Annotated[
    list[str] | None,
    typer.Option(
        "--gang-domain",
        metavar="LABEL",
        help="A node label, as of racks, within which gangs stay; repeat from narrow to wide.",
    ),
]
MinRuntime = Annotated[
    int,
    typer.Option(
        min=0,
        max=86_400,
        metavar="SECONDS",
        help="How long a borrower runs before it can be evicted for a guarantee.",
    ),
]
Preemption = Annotated[bool, typer.Option(help="Evict pods for more important ones.")]
Holds = Annotated[bool, typer.Option(help="Hold room for pods that smaller ones keep passing.")]
SpreadReplicas = Annotated[
    bool, typer.Option(help="Keep a node or card to half of a workload's replicas.")
]


def size_mib(flag: str, text: str) -> int:
    """The value of any flag that takes a size."""
    from gpuslice.core.model.units import as_quantity, requested_mib

    try:
        return requested_mib(as_quantity(text))
    except InputError as error:
        raise InputError(f"{flag}: {error}") from error


def address(flag: str, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise InputError(f"{flag} is {text!r}; write it like 127.0.0.1:8888")
    return host.strip("[]"), int(port)


def check_namespace(namespace: str | None) -> None:
    if namespace is not None and not re.fullmatch(_NAME, namespace):
        raise InputError(f"--namespace is {namespace!r}, which is not the name of one")


def pod_named(
    text: str, namespace: str | None, forms: str = "NAME or NAMESPACE/NAME"
) -> tuple[str | None, str]:
    """The namespace, if one is given, and the name."""
    check_namespace(namespace)
    if not (match := re.fullmatch(_POD, text)):
        raise InputError(f"{text!r} is not a pod's name; write {forms}")
    if namespace and match["namespace"] not in (None, namespace):
        raise InputError(f"{text} is not in the namespace {namespace}; give only one")
    return match["namespace"] or namespace, match["name"]
