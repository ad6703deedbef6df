"""What a model's name tells, for cards that are read from a file and cannot be asked."""

from gpuslice.core.model.requests import model_words

_CAPABILITIES = {
    (3, 7): "k80",
    (6, 0): "p100",
    (6, 1): "p4 p40",
    (7, 0): "v100 v100s",
    (7, 5): "t4 t4g",
    (8, 0): "a100 a800 a30",
    (8, 6): "a2 a10 a10g a16 a40 a4000 a5000 a6000",
    (8, 9): "l2 l4 l20 l40 l40s ada",
    (9, 0): "h20 h100 h200 h800 gh200",
    (10, 0): "b200 gb200",
    (12, 1): "gb10",
}
_BY_WORD = {word: level for level, words in _CAPABILITIES.items() for word in words.split()}


def capability_of(model: str) -> tuple[int, int] | None:
    return next((_BY_WORD[word] for word in model_words(model) if word in _BY_WORD), None)
