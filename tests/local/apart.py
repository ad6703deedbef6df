"""Runs a command as another user, with mounts of its own: `apart.py UID [TARGET=SOURCE]... -- ...`.

No account is made. A SOURCE of `tmpfs` is an empty one, and one for /etc is laid over it.
"""

import ctypes
import os
import sys
from pathlib import Path

NEW_MOUNTS, BIND, RECURSIVE, PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0, options=None):
    words = [each and os.fsencode(each) for each in (source, target, kind, options)]
    if libc.mount(*words[:3], ctypes.c_ulong(flags), words[3]):
        raise OSError(ctypes.get_errno(), f"mounting {source} on {target}")


def expose(paths):
    """The interpreter and the checkout may be where only root can go."""
    opened = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for path, descriptor in opened.items():
        closed = (each for each in reversed(path.parents) if not each.stat().st_mode & 1)
        if not path.exists() or (above := next(closed, None)):
            if path.exists():
                mount("tmpfs", above, "tmpfs", options="mode=755")
            path.mkdir(parents=True)
            mount(f"/proc/self/fd/{descriptor}", path, flags=BIND)


end = sys.argv.index("--")
assert libc.unshare(NEW_MOUNTS) == 0
mount("none", "/", flags=RECURSIVE | PRIVATE)
os.umask(0o022)
expose({Path(each).resolve() for each in (sys.prefix, sys.base_prefix, Path(__file__).parents[2])})
for target, source in (each.split("=") for each in sys.argv[2:end]):
    if target == "/etc":
        mount("overlay", target, "overlay", options=f"lowerdir={source}:/etc")
    elif source == "tmpfs":
        mount(source, target, source)
    else:
        mount(source, target, flags=BIND)
user = int(sys.argv[1])
os.setgroups([])
os.setgid(user)
os.setuid(user)
os.umask(0o077)
os.execvp(sys.argv[end + 1], sys.argv[end + 1 :])
