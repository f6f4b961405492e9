"""Which ranks are on one host, and how they divide its memory."""

import contextlib
import math
import os
import socket
from collections.abc import Mapping
from pathlib import Path

Neighbours = Mapping[str, int]  # for each name in ``memory_limits``, the number of ranks that are under that limit
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# The file that holds a cgroup's limit, by the name of its controller. In cgroups version 2 that name is empty.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def machine_identity() -> str:
    """Return text that is equal for processes that share a kernel, as the containers of one machine do."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def host_identity() -> str:
    """Return text that is equal for processes that share a kernel, a network and a process table.

    So each container counts as a host.
    """
    with contextlib.suppress(OSError):
        namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
        return " ".join([machine_identity(), *namespaces])
    return socket.gethostname()


def memory_limits() -> dict[str, int]:
    """Return the bytes of the machine and of each cgroup around this process, under names that all ranks agree on."""
    machine = machine_identity()
    limits = {}
    with contextlib.suppress(OSError, ValueError):
        limits[machine] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in _LIMIT_FILES:
                continue
            for cgroup in (Path(path), *Path(path).parents):
                folder = Path(f"{_CGROUPS}/{controller}/{cgroup}")
                with contextlib.suppress(OSError, ValueError):  # a cgroup without a limit has no file, or "max"
                    # By inode, because every container sees its own cgroup at the same path.
                    name = f"{machine} {controller} {folder.stat().st_ino}"
                    limits[name] = int((folder / _LIMIT_FILES[controller]).read_text())
    return limits


def host_capacity(neighbours: Neighbours | None = None) -> float:
    """Return the host memory that this rank may use, if each limit is divided equally among the ranks under it."""
    neighbours = neighbours or {}
    shares = [nbytes / neighbours.get(name, 1) for name, nbytes in memory_limits().items()]
    return min(shares, default=math.inf)
