"""Which ranks are on one host, and how they divide its memory."""

import contextlib
import math
import os
import socket
from collections.abc import Mapping
from pathlib import Path

Neighbours = Mapping[str, int]  # for each name in ``memory_limits``, the number of ranks that are under that limit
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def machine_identity() -> str:
    """Equal for processes that share a kernel, as the containers of one machine do."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def host_identity() -> str:
    """Equal for processes that share a kernel, a network and a process table. Containers count as hosts."""
    with contextlib.suppress(OSError):
        return " ".join([machine_identity(), *(os.readlink(f"/proc/self/ns/{space}") for space in ("net", "pid"))])
    return socket.gethostname()


def memory_limits() -> dict[str, int]:
    """The bytes of the machine and of each cgroup around this process, under names that all ranks agree on."""
    machine, limits = machine_identity(), {}
    with contextlib.suppress(OSError, ValueError, AttributeError):
        limits[machine] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for parent in (Path(path), *Path(path).parents):
                    folder = Path(f"{_CGROUPS}/{controllers}/{parent}")
                    with contextlib.suppress(OSError, ValueError):
                        # By inode, because every container sees its own cgroup at the same path.
                        limits[f"{machine} {controllers} {folder.stat().st_ino}"] = int((folder / name).read_text())
    return limits


def host_capacity(neighbours: Neighbours | None = None) -> float:
    """The host memory that this rank may use, if each limit is divided equally among the ranks under it."""
    shares = (nbytes / (neighbours or {}).get(name, 1) for name, nbytes in memory_limits().items())
    return min(shares, default=math.inf)
