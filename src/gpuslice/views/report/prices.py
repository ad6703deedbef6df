"""What an hour of each model of card costs."""

import re
from collections.abc import Iterable

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import model_words

_AMOUNT = re.compile(r"[0-9]{1,12}(\.[0-9]*)?|\.[0-9]+")


class Prices:
    def __init__(self, flags: Iterable[str]) -> None:
        self._by_words: dict[frozenset[str], float] = {}
        for text, entry in ((flag, entry) for flag in flags for entry in flag.split(",")):
            name, _, amount = entry.partition("=")
            words = frozenset(model_words(name))
            if not (words and _AMOUNT.fullmatch(amount.strip())):
                raise InputError(f"--price is {text[:80]!r}; write it like A100=2.50,T4=0.35")
            if self._by_words.setdefault(words, float(amount)) != float(amount):
                raise InputError(f"--price gives {name[:80]} two prices")

    def __bool__(self) -> bool:
        return bool(self._by_words)

    def of(self, model: str) -> float | None:
        """A name fits a model that has all its words, and `A100 80GB` wins over `A100`."""
        fitting = [words for words in self._by_words if words <= set(model_words(model))]
        closest = [words for words in fitting if not any(words < other for other in fitting)]
        prices = {self._by_words[words] for words in closest}
        if len(prices) > 1:
            raise InputError(f"several prices fit {model}; add --price '{model}=AMOUNT'")
        return next(iter(prices), None)
