"""What a tab asks to see, and the answer to it."""

import enum
from typing import Annotated

import msgspec

from gpuslice.views.web.latest import Latest
from gpuslice.views.web.picture import Show

_MOST_WORDS = 16
_MOST_OPENED = 10


class Order(enum.StrEnum):
    NAME = "name"
    ROOM = "room"


class Query(msgspec.Struct):
    q: str = ""
    show: Show = Show.ALL
    sort: Order = Order.ROOM
    node: str = ""  # shows all of its cards, in the place of those that `q` and `show` find
    # The pods whose remedies are open.
    why: Annotated[list[str], msgspec.Meta(max_length=_MOST_OPENED)] = []
    page: int = 1
    waiting: int = 1
    teams: int = 1


async def answer(latest: Latest, query: Query) -> bytes:
    await latest.freshen()
    await latest.adviser.freshen(query.why)
    picture, staleness = latest.picture, latest.staleness
    words = query.q.casefold().split()[:_MOST_WORDS]
    found = picture.on_node(query.node) if query.node else picture.search(words, query.show)
    arranged = picture.by_room if query.sort is Order.ROOM else picture.by_node
    opened = {owner: latest.adviser.about(owner) for owner in query.why if owner in picture.cases}
    view = {
        "source": _encodable(picture.overview.source),
        "at": picture.overview.at,
        "staleness": staleness and _encodable(staleness),
        "notes": picture.overview.notes,
        "totals": picture.totals,
        "nodes": arranged(found, words, query.page),
        "waiting": picture.waiting(words, query.waiting, opened),
        "queue_by_team": picture.overview.queue_by_team,
        "teams": picture.teams(words, query.teams),
    }
    return msgspec.json.encode(view)


def _encodable(text: str) -> str:
    """The text made safe for JSON, since a file's name need not be UTF-8."""
    return text.encode(errors="replace").decode()
