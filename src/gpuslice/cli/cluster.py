"""The two services that run on Kubernetes."""

import socket
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpuslice.cli.options import AliyunUnit, Dialects, NamespaceDialects, address
from gpuslice.cli.output import log_as_service
from gpuslice.core import units
from gpuslice.core.cards import DEFAULT_TENANTS, TopologyPolicy
from gpuslice.core.errors import InputError
from gpuslice.core.policies import DEFAULT_POLICY, policy_named

_Namespace = Annotated[str, typer.Option(help="Where the agents keep their Leases.")]
_Policy = Annotated[str, typer.Option(help="The placement policy.")]
_MetricsAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Serve /metrics, /healthz and /readyz here, with no authentication. Default: off.",
    ),
]


def _metrics_address(text: str | None) -> tuple[str, int] | None:
    return None if text is None else address("--metrics-address", text)


def scheduler(
    tls_cert: Annotated[Path, typer.Option(metavar="FILE", help="The webhook's certificate.")],
    tls_key: Annotated[Path, typer.Option(metavar="FILE", help="Its private key.")],
    webhook_address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the API server reaches the webhook.")
    ] = "0.0.0.0:8443",
    extender_address: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="Where kube-scheduler reaches the extender. It can bind pods and has no "
            "authentication, so keep it on loopback.",
        ),
    ] = "127.0.0.1:8888",
    metrics_address: _MetricsAddress = None,
    scheduler_name: Annotated[
        str, typer.Option(help="The profile name of the kube-scheduler that calls the extender.")
    ] = "gpuslice",
    policy: _Policy = DEFAULT_POLICY,
    namespace: _Namespace = "gpuslice",
    dialects: Dialects = "all",
    namespace_dialects: NamespaceDialects = None,
    aliyun_unit: AliyunUnit = "GiB",
) -> None:
    """Serve the admission webhook and the kube-scheduler extender."""
    from gpuslice.dialects.switches import Switches
    from gpuslice.kube.service import run_service
    from gpuslice.scheduler.service import Settings, serve

    settings = Settings(
        tls_cert=tls_cert,
        tls_key=tls_key,
        webhook_address=address("--webhook-address", webhook_address),
        extender_address=address("--extender-address", extender_address),
        metrics_address=_metrics_address(metrics_address),
        scheduler_name=scheduler_name,
        policy=policy_named(policy),
        namespace=namespace,
        switches=Switches.from_flags(dialects, namespace_dialects or [], aliyun_unit),
    )
    log_as_service()
    run_service(serve(settings))


def agent(
    node_name: Annotated[
        str | None, typer.Option(envvar="NODE_NAME", help="This node. Default: the host name.")
    ] = None,
    handover: Annotated[
        Literal["cdi", "env"],
        typer.Option(help="Hand cards over as CDI devices, or in NVIDIA_VISIBLE_DEVICES."),
    ] = "cdi",
    cdi_kind: Annotated[
        str, typer.Option(help="The CDI kind whose devices are named by card UUID.")
    ] = "nvidia.com/gpu",
    cdi_dir: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR",
            help="Where the runtime reads CDI specs; may be repeated. Those for dynamic MIG go in "
            "the last. Default: /etc/cdi and /var/run/cdi.",
        ),
    ] = None,
    dynamic_mig: Annotated[
        str,
        typer.Option(
            metavar="CARDS",
            help="Make MIG instances as pods need them on these cards: indexes, UUIDs or all. The "
            "node's annotation gpuslice.io/dynamic-mig wins over this.",
        ),
    ] = "",
    topology_policy: Annotated[
        Literal["auto", "none", "best-effort", "restricted", "single-numa-node"],
        typer.Option(help="kubelet's topology manager policy. auto reads it from kubelet."),
    ] = "auto",
    recovery: Annotated[
        int,
        typer.Option(
            min=1,
            metavar="SECONDS",
            help="How long an unhealthy card must pass its checks before it is used again.",
        ),
    ] = 120,
    passthrough: Annotated[
        bool, typer.Option("--passthrough", help="Also offer VFIO cards and vGPUs to KubeVirt.")
    ] = False,
    passthrough_name: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID=NAME", help="Pin a PCI device ID's resource name; may be repeated."
        ),
    ] = None,
    pci_ids: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The PCI ID database. Default: the system's, if any."),
    ] = None,
    headroom: Annotated[
        str, typer.Option(metavar="SIZE", help="Memory on each card that is never booked.")
    ] = "0",
    tenants: Annotated[
        int, typer.Option(min=1, max=256, help="The most containers on one card.")
    ] = DEFAULT_TENANTS,
    state_dir: Annotated[
        Path,
        typer.Option(metavar="DIR", help="Files are mounted from here, so use the host's path."),
    ] = Path("/var/lib/gpuslice"),
    kubelet_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Holds device-plugins/ and pod-resources/.")
    ] = Path("/var/lib/kubelet"),
    burst: Annotated[
        bool,
        typer.Option(
            "--burst", help="Let containers pass their compute share on an otherwise idle card."
        ),
    ] = False,
    over_limit_grace: Annotated[
        int,
        typer.Option(
            min=0,
            max=86400,
            metavar="SECONDS",
            help="How long a container may hold more than its limit before it gets an event.",
        ),
    ] = 30,
    evict_over_limit: Annotated[
        bool, typer.Option("--evict-over-limit", help="Also evict such a container's pod.")
    ] = False,
    node_labels: Annotated[
        bool, typer.Option(help="Set the nvidia.com/gpu.* labels that the node lacks.")
    ] = True,
    metrics_address: _MetricsAddress = None,
    policy: _Policy = DEFAULT_POLICY,
    namespace: _Namespace = "gpuslice",
) -> None:
    """Publish this node's cards and hand them to containers."""
    from gpuslice.agent.passthrough import resource_names
    from gpuslice.agent.service import Settings, serve
    from gpuslice.agent.survey import CardSettings
    from gpuslice.kube.service import run_service

    try:
        headroom_mib = units.requested_mib(headroom)
    except InputError as error:
        raise InputError(f"--headroom: {error}") from error
    if (passthrough_name or pci_ids) and not passthrough:
        raise InputError("--passthrough-name and --pci-ids need --passthrough beside them")
    settings = Settings(
        node=node_name or socket.gethostname().lower(),
        cdi_kind=cdi_kind if handover == "cdi" else None,
        cdi_dirs=tuple(cdi_dir or (Path("/etc/cdi"), Path("/var/run/cdi"))),
        cards=CardSettings(
            headroom_mib=headroom_mib,
            tenants=tenants,
            dynamic_mig=dynamic_mig,
            recovery_seconds=recovery,
        ),
        topology_policy=None if topology_policy == "auto" else TopologyPolicy(topology_policy),
        passthrough=resource_names(pci_ids, passthrough_name or []) if passthrough else None,
        state_dir=state_dir.absolute(),
        kubelet_dir=kubelet_dir.absolute(),
        burst=burst,
        over_limit_grace_seconds=over_limit_grace,
        evict_over_limit=evict_over_limit,
        node_labels=node_labels,
        metrics_address=_metrics_address(metrics_address),
        policy=policy_named(policy),
        namespace=namespace,
    )
    log_as_service()
    run_service(serve(settings))
