"""What this process may use of the machine, with affinity and container limits."""

import math
import os
import platform
import re
import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from forerun.errors import ForerunError, check_number

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# Under `ulimit -v`, address space is left for what follows the weights and the KV cache: threads, libraries, buffers.
_RESERVED_ADDRESSES = 2**28
# macOS compresses or swaps other programs' pages to make room. They are left a quarter of what is not wired.
_MACOS_SHARE = 0.75


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core, since a second thread on a core adds no bandwidth or arithmetic."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = _performance_cores() or psutil.cpu_count(logical=False) or 1
    for group in _control_groups(root, "cpu"):
        limit = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota = re.fullmatch(r"(\d+) (\d+)", limit)  # microseconds of CPU time, and the period that they are for
        if quota:
            cores = min(cores, math.ceil(int(quota[1]) / int(quota[2])))
    return max(1, cores)


def free_memory(root: Path = Path("/")) -> int:
    """What this process can still take, in bytes. FORERUN_FREE_MEMORY overrules the estimate."""
    chosen = os.environ.get("FORERUN_FREE_MEMORY")
    if chosen:
        return parse_size("FORERUN_FREE_MEMORY", chosen)
    memory = psutil.virtual_memory()
    free = memory.available
    if platform.system() == "Darwin":
        unwired = memory.total - getattr(memory, "wired", 0)
        free = max(free, int(_MACOS_SHARE * unwired) - psutil.Process().memory_info().rss)
    else:
        free = min([free, *_room_under_ulimits()])
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # Cached files count towards a group's usage, but give way.
            held = re.search(r"^(?:anon|total_rss) (\d+)$", _read(group / "memory.stat"), re.MULTILINE)
            free = min(free, int(limit) - (int(held[1]) if held else 0))
    return max(0, free)


def processor_name() -> str:
    named = re.search(r"^model name\s*: (.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return named[1] if named else platform.machine()


def parse_size(name: str, size: float | str) -> int:
    if not isinstance(size, str):
        return int(check_number(name, size, 1, 2**63))
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *((?:[kmgt]i?)?)b?", size.strip().lower())
    if not found:
        raise ForerunError(f"{name} must be a size such as 500MB or 4GiB, not {size!r:.60}")
    return int(float(found[1]) * _UNITS[found[2]])


def format_size(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e3:.0f} kB"


def _performance_cores() -> int | None:
    """On Apple's processors. A pass waits for its slowest thread, so the efficiency cores would hold it up."""
    if platform.system() != "Darwin":
        return None
    try:
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


def _room_under_ulimits() -> Iterator[int]:
    """`ulimit -v` and `ulimit -d` count the whole KV cache when it is reserved, touched or not."""
    for kind, counter in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            room = limit - getattr(psutil.Process().memory_info(), counter)
            yield room - min(_RESERVED_ADDRESSES, room // 2)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, any of which may set a limit, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
