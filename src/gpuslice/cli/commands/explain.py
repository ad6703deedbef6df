"""`gpuslice explain`: why a pod waits, or what it got."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import (
    EVERY_DIALECT,
    AliyunUnit,
    ClusterFiles,
    Dialects,
    GangDomains,
    MinRuntime,
    NamespaceDialects,
    Output,
    Preemption,
    Simulate,
    SpreadReplicas,
    TakeFrom,
    Tolerate,
    VolcanoFactor,
    check_namespace,
    pod_named,
)
from gpuslice.cli.origin import (
    DEFAULT_SUGGEST_AFTER,
    AgentNamespace,
    SuggestAfter,
    ThisMachine,
    chosen_origin,
)
from gpuslice.cli.output import Format, say
from gpuslice.core.placing.policies import DEFAULT_POLICY, policy_named


def explain(
    pod: Annotated[
        str,
        typer.Argument(
            metavar="POD",
            help="NAME or NAMESPACE/NAME, or a manifest: a path that starts with . or / or ends "
            "in .yaml, .yml or .json, or - for stdin.",
        ),
    ],
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", metavar="NAME", help="The pod's. Default: the kubeconfig's."
        ),
    ] = None,
    cluster: ClusterFiles = None,
    local: ThisMachine = False,
    simulate: Simulate = None,
    agent_namespace: AgentNamespace = "gpuslice",
    suggest_after: SuggestAfter = DEFAULT_SUGGEST_AFTER,
    policy: Annotated[str, typer.Option(help="The scheduler's, as in plan.")] = DEFAULT_POLICY,
    dialects: Dialects = EVERY_DIALECT,
    namespace_dialects: NamespaceDialects = None,
    aliyun_unit: AliyunUnit = "GiB",
    volcano_memory_factor: VolcanoFactor = 1,
    tolerate: Tolerate = None,
    take_from: TakeFrom = None,
    preemption: Preemption = True,
    spread_replicas: SpreadReplicas = True,
    gang_domains: GangDomains = None,
    min_runtime: MinRuntime = 60,
    output: Output = Format.TABLE,
) -> None:
    """Say why a pod waits and what would make it fit, or what it got and uses.

    Exits 1 if a pod waits or is invalid, or an object that asks for an accelerator is not planned.
    """
    import asyncio

    from gpuslice.cli.render.explain_report import as_text
    from gpuslice.cli.render.reports import as_json
    from gpuslice.core.queueing.rules import Rules
    from gpuslice.dialects.switches import Switches
    from gpuslice.views.overview.explanation import Status
    from gpuslice.views.overview.lookup import about_manifest, about_pod

    chosen_policy = policy_named(policy)
    switches = Switches.from_flags(
        dialects, namespace_dialects, aliyun_unit, tolerate, take_from, volcano_memory_factor
    )
    origin = chosen_origin(cluster, local, simulate, agent_namespace)
    check_namespace(namespace)
    rules = Rules(
        preempts=preemption,
        spreads_replicas=spread_replicas,
        gang_domains=tuple(gang_domains or ()),
        least_runtime_seconds=min_runtime,
    )
    if _is_manifest(pod):
        asked = about_manifest(origin, Path(pod), namespace, chosen_policy, switches, rules)
        explanations, notes, unread = asyncio.run(asked)
    else:
        named = pod_named(pod, namespace, "NAME, NAMESPACE/NAME, or ./FILE for a manifest")
        found = about_pod(origin, *named, chosen_policy, suggest_after, rules)
        (explanations, notes), unread = asyncio.run(found), []

    if output is Format.JSON:
        print(as_json({"pods": explanations, "notes": notes}))
    else:
        for note in notes:
            say(note)
        print(as_text(explanations, _is_manifest(pod)))
    if unread or any(each.status in (Status.WAITING, Status.INVALID) for each in explanations):
        raise typer.Exit(1)


def _is_manifest(text: str) -> bool:
    """Whether POD names a manifest. By its form alone, so that no file can stand in for a pod."""
    return (
        text == "-"
        or text.startswith((".", "/"))
        or text.lower().endswith((".yaml", ".yml", ".json"))
    )
