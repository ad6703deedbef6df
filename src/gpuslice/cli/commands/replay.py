"""`gpuslice replay`: how well each policy packs a trace."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Output
from gpuslice.cli.output import Format, say
from gpuslice.core.model.errors import InputError
from gpuslice.core.placing.policies import DEFAULT_POLICY, POLICIES, policy_named


class Mode(enum.StrEnum):
    FILL = "fill"
    TIMED = "timed"


class PlainPods(enum.StrEnum):
    POLICY = "policy"
    STOCK = "stock"


def replay(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="Pods, as CSV; - is stdin.")],
    cluster: Annotated[
        list[Path],
        typer.Option(
            metavar="FILE", help="The trace's list of nodes, or any cluster file; may be repeated."
        ),
    ],
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help=f"Some of {', '.join(POLICIES)}; may be repeated. Default: all."
        ),
    ] = None,
    mode: Annotated[
        Mode,
        typer.Option(
            help="fill: shuffle the pods and place them until --load is reached; none leaves. "
            "timed: they come and go at the trace's own times."
        ),
    ] = Mode.FILL,
    load: Annotated[
        int | None,
        typer.Option(
            min=1, max=1000, help="For fill: percent of the cards asked for. Default: 130."
        ),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=1000, help="For fill: how many shuffles. Default: 10.")
    ] = None,
    plain_pods: Annotated[
        PlainPods,
        typer.Option(help="Who places pods that want no GPU; stock is a model of kube-scheduler."),
    ] = PlainPods.POLICY,
    svg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the allocation curves there.")
    ] = None,
    output: Output = Format.TABLE,
) -> None:
    """Compare how well policies pack a trace, with the scheduler's own placement."""
    from functools import partial

    from gpuslice.cli.progress import Progress
    from gpuslice.cli.render import curves, replay_report, reports
    from gpuslice.core.placer import Placer
    from gpuslice.offline.cluster import read_cluster
    from gpuslice.offline.replay import Replay, hopeless, shareable
    from gpuslice.offline.traces import check_sizes, read_trace

    names = [name.strip() for listed in policy or () for name in listed.split(",")]
    policies = {name: policy_named(name) for name in names or (DEFAULT_POLICY, *POLICIES)}
    timed = mode is Mode.TIMED
    if timed and (load or seeds):
        raise InputError(
            "--load and --seeds are for --mode fill; a timed trace runs once, as it is"
        )
    if svg is not None:
        curves.check_destination(svg, [trace, *cluster])
    pods = read_trace(trace)
    nodes, left_out = shareable(read_cluster(cluster, for_replay=True).nodes.values())
    check_sizes(pods, nodes, trace)
    if left_out:
        say(f"cards in MIG mode or of unknown size are left out: {left_out}")
    if note := hopeless(nodes, pods):
        say(note)

    runs = range(1 if timed else seeds or 10)
    results = []
    with Progress(len(policies) * len(runs)) as progress:
        for name, chosen in policies.items():
            stock = plain_pods is PlainPods.STOCK
            replayer = Replay(nodes, partial(Placer, policy=chosen), stock, progress.within_step)
            of_policy = []
            for seed in runs:
                progress.start_step(name if timed else f"{name}, seed {seed + 1} of {len(runs)}")
                try:
                    of_policy.append(
                        replayer.timed(pods) if timed else replayer.fill(pods, seed, load or 130)
                    )
                except InputError as error:
                    raise InputError(f"{trace}: {error}") from error
            results.append(replay_report.policy_report(name, of_policy))

    report = replay_report.ReplayReport(
        mode=mode.value,
        load_percent=None if timed else load or 130,
        seeds=len(runs),
        plain_pods=plain_pods.value,
        nodes=len(nodes),
        cards=sum(len(node.cards) for node in nodes),
        policies=results,
    )
    print(reports.as_json(report) if output is Format.JSON else replay_report.as_text(report))
    if svg is not None:
        svg.write_text(curves.as_svg(report), encoding="utf-8")
