"""`gpuslice plan`: where pods would go, changing nothing."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import (
    AliyunUnit,
    ClusterFiles,
    Dialects,
    NamespaceDialects,
    Output,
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
    output: Output = Format.TABLE,
) -> None:
    """Show where pods would go, changing nothing.

    Exits 0 if every pod is placed, and 1 if one waits or is invalid or a card is oversold.
    """
    from gpuslice.cli.current_cluster import take_snapshot
    from gpuslice.cli.render import reports
    from gpuslice.dialects.switches import Switches
    from gpuslice.offline.manifests import read_pods
    from gpuslice.offline.plan import plan as make_plan

    chosen_policy = policy_named(policy)
    switches = Switches.from_flags(dialects, namespace_dialects or [], aliyun_unit, tolerate or [])
    snapshot = take_snapshot(cluster or [])
    notes = snapshot.notes()
    templates = []
    for path in pods or []:
        wanted = read_pods(path)
        templates += wanted.pods
        for quota in wanted.quotas:
            snapshot.quotas.see(quota)
        notes += wanted.notes or (
            [] if wanted.pods or wanted.quotas else [f"{path}: holds no pods"]
        )
    outcomes, nodes = make_plan(snapshot, templates, chosen_policy, switches)

    for note in notes:
        say(note)
    pod_reports = [reports.pod_report(outcome) for outcome in outcomes]
    cards = reports.card_reports(nodes)
    placed = sum(outcome.status == "placed" for outcome in outcomes)
    if output is Format.JSON:
        print(reports.as_json({"pods": pod_reports, "cards": cards}))
    elif outcomes:
        print(reports.pod_table(pod_reports), reports.card_table(cards), sep="\n\n")
        print(f"\n{placed} of {len(outcomes)} pods placed.")
    else:
        print(reports.card_table(cards))
    if placed < len(outcomes) or any(state.oversold for node in nodes for state in node.cards):
        raise typer.Exit(1)
