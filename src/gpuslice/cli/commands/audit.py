"""`gpuslice audit`: what is booked on each card, whichever system placed the pods."""

import gc
from typing import Annotated

import typer

from gpuslice.cli.options import ClusterFiles, Output
from gpuslice.cli.output import Format


def audit(
    cluster: ClusterFiles = None,
    problems: Annotated[
        bool, typer.Option("--problems", help="Leave out the cards that are fine.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Show what is booked on each card, whichever system placed the pods.

    It only reads, and needs nothing of gpuslice in the cluster. Exits 1 if a card is oversold.
    """
    from gpuslice.cli.current_cluster import take_snapshot
    from gpuslice.cli.render import audit_report
    from gpuslice.cli.render.reports import as_json
    from gpuslice.offline.audit import audit as make_audit

    gc.disable()  # a large dump is millions of objects, and all of them live to the end
    found = make_audit(take_snapshot(cluster or [], for_audit=True))
    shown = [card for card in found.cards if not (problems and card.is_fine)]
    if output is Format.JSON:
        cards = [audit_report.card_report(card) for card in shown]
        notes = found.notes + found.oversold_groups
        print(as_json({"cards": cards, "unknown": found.unknown, "notes": notes}))
    else:
        print(audit_report.as_text(found, shown))
    if found.oversold:
        raise typer.Exit(1)
