"""Searching the labels of nodes, by key, by value or as key=value."""

from collections.abc import Iterable, Mapping, Sequence

from gpuslice.kube.objects import KubeNode

_MOST_SHOWN = 4


class Labels:
    def __init__(self, nodes: Mapping[str, KubeNode]) -> None:
        self._labels = {name: node.metadata.labels for name, node in nodes.items()}
        self._texts = {name: _text(_pairs(labels)) for name, labels in self._labels.items()}

    def nodes_with(self, word: str) -> set[str]:
        """The word must be in lower case."""
        part = self._sought(word)
        return {name for name, text in self._texts.items() if part in text}

    def matching(self, nodes: Iterable[str], words: Sequence[str]) -> dict[str, list[str]]:
        """For each of these nodes, the first few of its labels that have one of the words."""
        parts = [self._sought(word) for word in words]

        def of(name: str) -> list[str]:
            pairs = _pairs(self._labels.get(name, {})) if parts else []
            return [e for e in pairs if any(part in _text([e]) for part in parts)][:_MOST_SHOWN]

        return {name: of(name) for name in nodes}

    def _sought(self, word: str) -> str:
        """`rack=1` does not find rack=10, unless no value ends there and more may yet be typed."""
        whole = f"{word}\n"
        is_whole = word.partition("=")[2] and any(whole in text for text in self._texts.values())
        return whole if is_whole else word


def _pairs(labels: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in labels.items()]


def _text(pairs: Iterable[str]) -> str:
    return "".join(f"{pair}\n" for pair in pairs).casefold()
