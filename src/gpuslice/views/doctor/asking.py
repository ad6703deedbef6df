"""What the checks of a cluster share: a refused call costs only the checks that need it."""

import re
from collections.abc import Awaitable
from typing import TypeVar

from gpuslice.agent.checks.findings import Check, Finding
from gpuslice.kube.api import ApiError

T = TypeVar("T")

CLUSTER = "cluster"  # the subject of what is not about a node or a pod
NOT_FOUND = 404
REINSTALL = "Install or upgrade gpuslice's Helm chart, which creates it."
_FORBIDDEN = 403


async def answer(call: Awaitable[T]) -> T | ApiError:
    try:
        return await call
    except ApiError as error:
        return error


def unanswered(check: Check, error: ApiError, right: str) -> Finding:
    """The finding for a check whose API call failed. `right` completes "the right to ..."."""
    fix = f"Ask for the right to {right}." if error.status == _FORBIDDEN else "Try again."
    return check.unknown(f"Not checked: {str(error).rstrip('.')}.", fix)


def version_in(text: str) -> tuple[int, ...] | None:
    """The version in a text such as `v1.31.2-eks-7f9249a` or `containerd://1.7.27`."""
    found = re.search(r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", text)
    return tuple(int(part or 0) for part in found.groups()) if found else None
