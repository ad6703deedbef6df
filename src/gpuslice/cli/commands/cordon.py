"""Taking single cards out of use."""

from typing import Annotated

import typer

from gpuslice.cli.output import plain
from gpuslice.core.model.errors import InputError

_Node = Annotated[str, typer.Argument(metavar="NODE")]
_Cards = Annotated[list[str], typer.Argument(metavar="CARD...", help="Indexes, UUIDs or all.")]


def cordon(node: _Node, cards: _Cards) -> None:
    """Place no new pods on these cards of a node. Running pods stay."""
    _change(node, cards, True)


def uncordon(node: _Node, cards: _Cards) -> None:
    """Use cordoned cards again."""
    _change(node, cards, False)


def _change(node: str, names: list[str], cordoned: bool) -> None:
    import asyncio

    from gpuslice.kube.api import ApiError
    from gpuslice.kube.card_lists import set_cordoned

    try:
        cards = asyncio.run(set_cordoned(node, names, cordoned))
    except ApiError as error:
        raise InputError(str(error)) from error
    for card in cards:
        print(plain(f"Card {card.index} of {node} is {'cordoned' if cordoned else 'uncordoned'}."))
