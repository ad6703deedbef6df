"""Labelling the limiter's files, since nothing relabels a device plugin's mounts.

glibc skips a preload file that it may not read, so a wrong label would lift the limit.
"""

import os
from pathlib import Path

from gpuslice.files.warnings import warn_once

_ATTRIBUTE = "security.selinux"
# With no categories, since each container has its own and all of them read the library.
_FOR_CONTAINERS = b"system_u:object_r:container_file_t:s0"


def open_to_containers(path: Path) -> None:
    try:
        label = os.getxattr(path, _ATTRIBUTE)
    except OSError:
        return  # no SELinux
    if label.rstrip(b"\0") == _FOR_CONTAINERS:
        return
    try:
        os.setxattr(path, _ATTRIBUTE, _FOR_CONTAINERS)
    except OSError as error:
        # Some policies lack that type and some mounts fix their label, with the files readable.
        # If they are not, the backstop finds the processes that run without the limiter.
        warn_once(f"the limiter's files cannot be labelled container_file_t: {error.strerror}")
