"""How many owners of cards have come and gone."""

from collections import OrderedDict

_REMEMBERED = 512


class Turnover:
    """Counts arrivals and departures. A booking released and soon made again has only moved."""

    def __init__(self) -> None:
        self.arrivals = self.departures = 0
        self._released: OrderedDict[str, bool] = OrderedDict()

    def came(self, key: str) -> None:
        if self._released.pop(key, False):
            self.departures -= 1
        else:
            self.arrivals += 1

    def went(self, key: str) -> None:
        self.departures += 1
        self._released[key] = True
        if len(self._released) > _REMEMBERED:
            self._released.popitem(last=False)
