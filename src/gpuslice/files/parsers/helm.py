"""What Helm prints around a chart's manifests: a header, the values, and the chart's notes."""

import re
from typing import Any

from gpuslice.core.model.errors import InputError

_HEAD_BYTES = 256 << 10  # `--debug` logs much before the header
# Helm writes these with capitals, and no Kubernetes object has such keys.
_OPENING = re.compile(
    rb"^(NAME: \S+\s*\nLAST DEPLOYED: |(HOOKS|MANIFEST):[ \t\r]*$|Error: |# Source: )",
    re.M,
)
_MARK = re.compile(
    rb"""^(?:
        (?P<header> NAME:[ ]\S+\s*\nLAST[ ]DEPLOYED:[ ] | Pulled:[ ]\S | Digest:[ ]sha
                  | Release[ ]".*"[ ](?:has|does)
                  | (?:USER-SUPPLIED|COMPUTED)[ ]VALUES:[ \t\r]*$ )
      | (?P<hooks> HOOKS:[ \t\r]*$ ) | (?P<manifest> MANIFEST:[ \t\r]*$ )
      | (?P<notes> NOTES:[ \t\r]*$ )
      | (?P<source> (?=\#[ ]Source:[ ]) ) | (?P<separator> (?=---) ) | (?P<error> Error:[ ].* )
    )""",
    re.M | re.X,
)
_LOG = re.compile(rb"level=|\w+\.go:\d+: ")
# Notes are free text, so only the start of another run's output ends them.
_ENDS_NOTES = ("header", "source")
_READ = ("manifest", "hooks")


def manifest_parts(data: bytes, start: int) -> list[tuple[int, int]] | None:
    """The start and end of each stretch of manifests, or None if this is not from Helm.

    Hooks come last, so that a test's pod does not take the room of what it tests.
    """
    if not _OPENING.search(data, 0, _HEAD_BYTES):
        return None
    parts: dict[str, list[tuple[int, int]]] = {section: [] for section in _READ}
    section, is_listed = "header" if _LOG.match(data, start) else "manifest", False
    for mark in _MARK.finditer(data):
        name = str(mark.lastgroup)
        if section == "notes" and name not in _ENDS_NOTES:
            continue
        if name == "error":
            said = mark[0].strip().decode(errors="replace")[:200]
            raise InputError(f"is not complete, because Helm said {said!r}")
        if name in ("source", "separator"):
            if section in _READ:
                continue
            name = "manifest"
        if section in _READ and start < mark.start():
            parts[section].append((start, mark.start()))
        section, start = name, mark.end()
        is_listed |= name == "manifest"
    if section in _READ:
        parts[section].append((start, len(data)))
    if not (is_listed or parts["manifest"]) and b"LAST DEPLOYED: " in data:
        raise InputError("is Helm's output with no MANIFEST; add --dry-run, or use `helm get all`")
    return parts["manifest"] + parts["hooks"]


def release_manifests(document: Any) -> list[str] | None:
    """The YAML in a release that was printed with `-o json` or `-o yaml`, if this is one."""
    match document:
        case {"manifest": str(manifest), "info": dict()} if "kind" not in document:
            hooks = document["hooks"] if isinstance(document.get("hooks"), list) else []
            return [manifest, *(str(e.get("manifest", "")) for e in hooks if isinstance(e, dict))]
    return None
