"""What saved output of nvidia-smi says of cards that are lost or unhealthy."""

import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

from gpuslice.hardware import faults

# Drivers name the card by its index, its PCI address or both. With 2>&1 the line may be anywhere.
_LOST = re.compile(
    r'"?Unable to (?:determine|detect) the device handle for gpu ?(?:(?P<index>[0-9]{1,3}): )?'
    r'(?:(?P<bus>[0-9a-f:]{5,15}\.[0-9]): )?:? ?(?P<cause>[^.,;"\r\n]*)[^\r\n]*',
    re.IGNORECASE,
)
_WARNING = re.compile(r"WARNING: infoROM is corrupted[^\r\n]*")
# In any field these are about the card. Other errors may be about that field alone.
_GONE = ("gpu is lost", "gpu requires reset")
_ERRORS = (*_GONE, "unknown error", "err!", "timeout", "gpu access blocked by the operating system")
ERROR = re.compile(rf"\[?(?:{'|'.join(_ERRORS)})\]?", re.IGNORECASE)

# By their names in a query. The agent needs the same to call a card healthy.
_VITAL = ("uuid", "memory.", "compute_mode", "mig.mode.current", "processes")
_FAILED_MEMORY = ("remapped_rows.pending", "remapped_rows.failure", "retired_pages.pending")
_RESET_WANTED = ("reset_status.reset_required", "reset_status.drain_and_reset_recommended")
_RECOVERIES = ("reset", "reboot", "drain")


class Lost(Struct, frozen=True):
    """A card that nvidia-smi could not open, and so left out."""

    index: int | None
    bus: str | None
    cause: str

    def note(self, node: str) -> str:
        card = "a card" if self.index is None else f"card {self.index}"
        address = f" at {self.bus}" if self.bus else ""
        return f"{card} of {node}{address} is left out, since {faults.unreadable(self.cause)}"


def split_lost(text: str) -> tuple[str, list[Lost]]:
    """The report with nvidia-smi's complaints blanked, and the cards that it has lost."""
    lost = (
        Lost(int(m["index"]) if m["index"] else None, m["bus"], m["cause"].strip()[:80])
        for m in _LOST.finditer(text)
    )
    return _WARNING.sub("", _LOST.sub("", text)), list(dict.fromkeys(lost))


def is_error(value: str) -> bool:
    return ERROR.fullmatch(value) is not None


def fault_in(fields: Mapping[str, str], every_value: Iterable[str]) -> str | None:
    """Why a card is unhealthy. `fields` are named as in a query."""
    if gone := next((v for each in every_value if (v := each.strip("[]")).lower() in _GONE), None):
        return faults.unreadable(gone)
    for name, value in fields.items():
        if name.startswith(_VITAL) and is_error(value):
            return faults.unreadable(value.strip("[]"))
    said_yes = {name for name, value in fields.items() if value.lower() in ("yes", "1", "true")}
    if said_yes.intersection(_FAILED_MEMORY):
        return faults.NEEDS_RESET
    action = fields.get("gpu_recovery_action", "")
    if any(word in action.lower() for word in _RECOVERIES):
        return f"the driver asks for a recovery action ({action[:40]})"
    return "the driver asks for a reset" if said_yes.intersection(_RESET_WANTED) else None
