"""`gpuslice show-gpus`: the user's own cards, and what clouds offer."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import ClusterFiles, Output, size_mib
from gpuslice.cli.output import Format
from gpuslice.core.model.errors import InputError


def show_gpus(
    gpu: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME[:QTY]", help="Such as A100, A100-80GB:8 or L4:0.25, in any case."
        ),
    ] = None,
    cluster: ClusterFiles = None,
    cloud: Annotated[
        list[str] | None,
        typer.Option("--cloud", metavar="CLOUD", help="Only this cloud; may be repeated."),
    ] = None,
    region: Annotated[
        str | None, typer.Option("--region", metavar="REGION", help="Only this region.")
    ] = None,
    min_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The least DEVICE_MEM, such as 40Gi.")
    ] = None,
    everything: Annotated[
        bool,
        typer.Option(
            "--all", "-a", help="Every machine, not one for each GPU, and your cards node by node."
        ),
    ] = False,
    all_regions: Annotated[
        bool, typer.Option("--all-regions", help="Every region of a machine, not the cheapest.")
    ] = False,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="First download SkyPilot's catalog, for prices.")
    ] = False,
    mirror: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="GPUSLICE_CATALOG_URL",
            help="Where --refresh gets URL/CLOUD/vms.csv. Default: SkyPilot's repository.",
        ),
    ] = None,
    catalog: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Read DIR/CLOUD/vms.csv, and no downloaded catalog."),
    ] = None,
    no_cards: Annotated[bool, typer.Option("--no-cards", help="Leave out your own cards.")] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a cluster has to begin answering.")
    ] = 2.5,
    output: Output = Format.TABLE,
) -> None:
    """Show your own cards, then what clouds offer, cheapest first.

    \b
    DEVICE_MEM     The memory of one device, whatever the count. For a fraction
                   of a card, it is that slice's.
    HOST_MEM       The main memory of the whole machine.
    FREE           What is not booked, added up over the row's cards in service.
    LARGEST_SHARE  The most that one container could get on one of them now.

    A GiB is 1024 MiB. Prices are US dollars an hour for the whole machine. Unknown is -.
    Exits 1 if nothing matches or a download fails.
    """
    from gpuslice.catalog.search import Wish, name_and_quantity
    from gpuslice.cli.own_cards import OwnCards, own_cards
    from gpuslice.cli.render import show_gpus_listing as listing

    if refresh and catalog:
        raise InputError("--refresh fills the cache, which --catalog passes over; give only one")
    if no_cards and cluster:
        raise InputError("--no-cards leaves out what --cluster gives; give only one")
    if not 0 < timeout <= 3600:
        raise InputError(f"--timeout: {timeout:g} is not a number of seconds above 0, up to 3600")
    name, quantity = (None, None) if gpu is None else name_and_quantity(gpu)
    least = None if min_memory is None else size_mib("--min-memory", min_memory)
    wish = Wish(name=name, quantity=quantity, region=region, least_memory_mib=least)
    clouds = list(dict.fromkeys(each.strip().lower() for each in cloud or []))

    refreshed = True
    if refresh:
        from gpuslice.cli.show_gpus_refresh import refresh_catalog

        refreshed = refresh_catalog(mirror, clouds)
    known = listing.read_catalog(catalog, clouds, wish)
    own = OwnCards() if no_cards else own_cards(cluster or [], timeout)
    matched = listing.show(wish, own, known, everything, all_regions, output)
    if not (matched and refreshed):
        raise typer.Exit(1)
