"""`gpuslice report`: who booked and used how much card-time, and what that costs."""

import os
import time
from typing import Annotated, Literal

import typer

from gpuslice.cli.output import say
from gpuslice.core.model.errors import InputError


def report(
    since: Annotated[
        str,
        typer.Option(metavar="TIME", help="The start: a time ago like 12h or 7d, or a UTC date."),
    ] = "7d",
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The end, likewise. Default: now.")
    ] = None,
    by: Annotated[
        str, typer.Option(metavar="GROUP", help="namespace, pod, model or label=KEY.")
    ] = "namespace",
    price: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL=AMOUNT",
            help="The cost of a booked card-hour, like A100=2.50,T4=0.35; may be repeated.",
        ),
    ] = None,
    prometheus: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="GPUSLICE_PROMETHEUS",
            help="The Prometheus that scrapes the agents. GPUSLICE_PROMETHEUS_TOKEN may have a "
            "bearer token for it.",
        ),
    ] = None,
    output: Annotated[
        Literal["table", "json", "csv"], typer.Option("--output", "-o", help="How to print it.")
    ] = "table",
) -> None:
    """Add up the card-hours that pods booked and used, from Prometheus.

    A share counts as its part of the card's memory or compute, whichever is larger.
    """
    from gpuslice.cli.render.card_hours import as_csv, as_table
    from gpuslice.cli.render.reports import as_json
    from gpuslice.views.report.build import build_report
    from gpuslice.views.report.period import period_of
    from gpuslice.views.report.prices import Prices
    from gpuslice.views.report.prometheus import prometheus_at

    period, prices = period_of(since, until, int(time.time())), Prices(price or ())
    if not prometheus:
        raise InputError(
            "name the Prometheus that scrapes the agents, with --prometheus URL or "
            "GPUSLICE_PROMETHEUS"
        )
    token = os.environ.get("GPUSLICE_PROMETHEUS_TOKEN", "").strip()
    with prometheus_at(prometheus, token) as source:
        found = build_report(source, period, by, prices)
    if output == "csv":
        print(as_csv(found), end="")
        for note in found.notes:
            say(note)
    else:
        print(as_json(found) if output == "json" else as_table(found, bool(prices)))
