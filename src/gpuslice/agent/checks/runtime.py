"""What matters of a container runtime's settings, whichever runtime it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

DEFAULT_CDI_DIRS = ("/etc/cdi", "/var/run/cdi")


@dataclass(frozen=True, kw_only=True)
class Runtime:
    name: str
    config: PurePath
    cdi: bool | None  # None if it is left to a default that we do not know
    cdi_dirs: tuple[str, ...]
    default_handler: str
    # The program of each handler, which a RuntimeClass names.
    handlers: Mapping[str, str]
    # The program of each OCI hook, by the file that sets it up.
    hooks: Mapping[PurePath, str]
    # These complete "Set ...".
    cdi_setting: str = ""
    default_setting: str


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Lays one config over another: tables merge key by key, and any other value is replaced."""
    both = {
        key: merged(under[key], value)
        for key, value in over.items()
        if isinstance(value, dict) and isinstance(under.get(key), dict)
    }
    return under | over | both
