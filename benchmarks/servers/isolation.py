"""Runs a program where nothing but loopback can be reached, and where its children end with it."""

import fcntl
import os
import resource
import socket
import struct
import sys
from pathlib import Path

_MARK = "JITNEY_ISOLATED"
_SET_FLAGS, _UP = 0x8914, 0x1
UNSHARE = [
    *"unshare --net --pid --fork --kill-child --mount-proc".split(),  # noqa: SIM905
    *([] if os.geteuid() == 0 else ["--map-root-user"]),
]


def isolate() -> None:
    """Starts this program again in namespaces of its own."""
    if _MARK not in os.environ:
        # The first process of a namespace must reap the orphans, as a shell does.
        command = [*UNSHARE, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {_MARK: "1"})
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        raise RuntimeError("this namespace has a route past loopback")
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
