"""Why a card is unhealthy, in the same words whether the driver is asked or its report is read."""

NEEDS_RESET = "it has failed memory and needs a reset"


def unreadable(cause: str) -> str:
    return f"NVML cannot read it ({cause})"
