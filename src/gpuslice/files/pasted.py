"""What a terminal adds around a command's output: prompts, warnings and errors."""

import re

_EDGE_BYTES = 16_384
_MOST_ENDING_LINES = 20

_JSON_OPENING = rb'(\{\s*["}]|\[\s*[][{"])'
JSON_START = re.compile(rb"\s*" + _JSON_OPENING)
_JSON_LINE = re.compile(b"^" + _JSON_OPENING, re.M)
_STRUCTURE = re.compile(rb"^(---|[ ]+[\w./-]+:\s|kind:|nodes:)", re.M)
# A key whose value is not itself `words: words`, as in `bash: warning: setlocale`.
_YAML_LINE = re.compile(
    rb"""^[ \t]*(
        --- | -[ ] | %YAML | \{ | \[\s*[][{"]
        | (?!(?i:warning):|Pulled:|Digest:)
          ["']?[\w./<-]+["']?: ([\r\n\t] | [ ](?![ ]*\w[^\n\#]*:[ ]))
    )""",
    re.M | re.X,
)
_FAILURE = re.compile(
    rb"^(Error from server|error: |Unable to connect to the server|The connection to the server).*",
    re.M,
)
_NOTES = re.compile(rb"^NOTES:[ \t\r]*$", re.M)
_ENDING = re.compile(
    r"""
    (?![\s<-]) ((?!:[ ])[^,;\t])* [$\#%>]      # a prompt, with no mark of YAML, CSV or XML
    | (\(\S+\)[ ])? \[?[\w.-]+@[\w.-]+[: ] [^$\#]* [$\#][ ] .*    # one with a command
    | [$\u276f\u279c].* | (?i:warning):[ ].* | ``` | exit | logout
    | Connection[ ]to[ ].*closed\. | Script[ ]done.*
    """,
    re.X,
)


def content_start(data: bytes, start: int = 0) -> int:
    """Where YAML or JSON begins, after whatever stands above it. `start`, if that is not plain."""
    head = data[start : start + _EDGE_BYTES]
    found = _JSON_LINE.search(head)
    if not found or _STRUCTURE.search(head, 0, found.start()):
        found = _YAML_LINE.search(head)
    return start + found.start() if found else start


def starts_yaml(data: bytes, start: int) -> bool:
    return _YAML_LINE.match(data[start : start + _EDGE_BYTES].lstrip()) is not None


def failure_in(data: bytes) -> str | None:
    """kubectl prints what it could get along with its error, and half a dump would mislead."""
    head, tail = data[:_EDGE_BYTES], data[-_EDGE_BYTES:].partition(b"\n")[2]
    # A chart's notes may quote any error.
    found = _FAILURE.search(_NOTES.split(head)[0]) or _FAILURE.search(_NOTES.split(tail)[0])
    return found[0].strip().decode(errors="replace")[:200] if found else None


def without_ending(data: bytes) -> bytes:
    _, *lines = data[-_EDGE_BYTES:].rsplit(b"\n", _MOST_ENDING_LINES)
    kept = end = len(data)
    for line in reversed(lines):
        end -= len(line) + 1
        if text := line.decode(errors="replace").rstrip():
            if not _ENDING.fullmatch(text):
                break
            kept = end + 1
    return data[:kept]
