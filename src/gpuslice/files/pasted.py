"""What a terminal adds around a command's output: prompts, warnings and errors."""

import re

_EDGE_BYTES = 16_384

_CONTENT = re.compile(
    rb"""^[ \t]*(
        --- | -[ ] | %YAML | \{ | \[\s*[][{"]
        | (?!warning:) ["']?[a-z][\w./-]*["']?[ ]*:\s
    )""",
    re.M | re.X,
)
_FAILURE = re.compile(
    rb"^(Error from server|error: |Unable to connect to the server|The connection to the server).*",
    re.M,
)
# A prompt ends in one of these signs, and has none of the marks of YAML, CSV or XML.
_ENDING = re.compile(
    rb"\n((?![\s<-])((?!: )[^\n,;\t])*([$#%>]|\xe2\x9d\xaf)|(?i:warning): .*|```)\s*\Z"
)


def content_start(data: bytes, start: int = 0) -> int:
    """Where YAML or JSON begins, after whatever stands above it. `start`, if that is not plain."""
    found = _CONTENT.search(data[start : start + _EDGE_BYTES])
    return start + found.start() if found else start


def failure_in(data: bytes) -> str | None:
    """kubectl prints what it could get along with its error, and half a dump would mislead."""
    tail = data[-_EDGE_BYTES:].partition(b"\n")[2]
    found = _FAILURE.search(data[:_EDGE_BYTES]) or _FAILURE.search(tail)
    return found[0].strip().decode(errors="replace")[:200] if found else None


def without_ending(data: bytes) -> bytes:
    kept = len(data)
    start = max(0, kept - _EDGE_BYTES)
    while found := _ENDING.search(data, start, kept):
        kept = found.start()
    return data if kept == len(data) else data[: kept + 1]
