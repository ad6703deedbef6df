"""`gpuslice plan`: where pods would go, changing nothing."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import (
    AliyunUnit,
    ClusterFiles,
    Dialects,
    GangDomains,
    NamespaceDialects,
    Output,
    Preemption,
    SpreadReplicas,
    TakeFrom,
    Tolerate,
)
from gpuslice.cli.output import Format, say
from gpuslice.core.placing.policies import DEFAULT_POLICY, POLICIES, policy_named


def plan(
    pods: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PODS]...", help="Manifests, as YAML or JSON; - is stdin."),
    ] = None,
    cluster: ClusterFiles = None,
    policy: Annotated[str, typer.Option(help=f"One of {', '.join(POLICIES)}.")] = DEFAULT_POLICY,
    dialects: Dialects = "all",
    namespace_dialects: NamespaceDialects = None,
    aliyun_unit: AliyunUnit = "GiB",
    tolerate: Tolerate = None,
    take_from: TakeFrom = None,
    preemption: Preemption = True,
    spread_replicas: SpreadReplicas = True,
    gang_domains: GangDomains = None,
    output: Output = Format.TABLE,
) -> None:
    """Show where pods would go and whom they would evict, changing nothing.

    Exits 0 if every pod is placed, and 1 if one waits, is invalid or is preempted, or a card is
    oversold.
    """
    from gpuslice.cli.current_cluster import take_snapshot
    from gpuslice.cli.render import reports
    from gpuslice.core.model.units import counted
    from gpuslice.core.queueing.rules import Rules
    from gpuslice.dialects.switches import Switches
    from gpuslice.offline.manifests import read_pods
    from gpuslice.offline.plan import plan as make_plan

    chosen_policy = policy_named(policy)
    switches = Switches.from_flags(
        dialects, namespace_dialects or [], aliyun_unit, tolerate or [], take_from or []
    )
    snapshot = take_snapshot(cluster or [])
    notes = snapshot.notes()
    templates = []
    for path in pods or []:
        wanted = read_pods(path)
        templates += wanted.pods
        for setting in wanted.settings:
            snapshot.add_setting(setting, in_cluster=False)
        for found in wanted.dra:
            snapshot.add_dra(found, in_cluster=False)
        notes += wanted.notes or (
            [] if wanted.pods or wanted.settings or wanted.dra else [f"{path}: holds no pods"]
        )
    rules = Rules(
        preempts=preemption,
        spreads_replicas=spread_replicas,
        gang_domains=tuple(gang_domains or ()),
    )
    made = make_plan(snapshot, templates, chosen_policy, switches, rules)
    outcomes, nodes = made.outcomes, made.nodes

    for note in notes + snapshot.notes_on_terms() + made.notes:
        say(note)
    pod_reports = [reports.pod_report(outcome) for outcome in outcomes]
    cards, kept = reports.card_reports(nodes, snapshot.closed), reports.kept_reports(made.kept)
    placed = sum(outcome.status == "placed" for outcome in outcomes)
    if output is Format.JSON:
        print(reports.as_json({"pods": pod_reports, "cards": cards, "kept": kept}))
    elif outcomes:
        print(reports.pod_table(pod_reports), reports.card_table(cards, kept), sep="\n\n")
        victims = sum(len(outcome.victims) for outcome in outcomes)
        evicted = f" {counted(victims, 'pod')} would be evicted." if victims else ""
        print(f"\n{placed} of {len(outcomes)} pods placed.{evicted}")
    else:
        print(reports.card_table(cards, kept))
    if placed < len(outcomes) or any(state.oversold for node in nodes for state in node.cards):
        raise typer.Exit(1)
