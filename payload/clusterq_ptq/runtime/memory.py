"""The host's memory, and the peaks of a run and of each phase."""

import contextlib
import ctypes
import os
import resource
import sys
from pathlib import Path


def host_memory_bytes() -> int:
    """Return the memory that this node's ranks have between them: the least that Slurm or a container allows."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):  # The file says "max" where there is no limit.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))

    def slurm(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}") or 0)

    # Slurm counts MiB, and sets the variable for the kind of request that was made. Zero means all.
    granted = slurm("MEM_PER_NODE") or slurm("MEM_PER_CPU") * slurm("CPUS_ON_NODE")
    granted = granted or slurm("MEM_PER_GPU") * slurm("GPUS_ON_NODE")
    if granted > 1:  # A site that does not schedule memory gives every job 1 MiB.
        limits.append(granted * 2**20)
    return min(limits)


def release_freed_memory() -> None:
    """Give the system back what glibc's allocator keeps. Its gaps would otherwise grow with every layer."""
    with contextlib.suppress(AttributeError):  # Other C libraries lack the call.
        ctypes.CDLL(None).malloc_trim(0)


class PeakMemory:
    """GPU memory on CUDA, summed over this process's GPUs. Resident memory on CPU."""

    def __init__(self, device_type: str) -> None:
        self._on_gpu = device_type == "cuda"
        self._earlier_phases = 0
        self.gpus: list[int] = []  # filled in once CUDA is up, so that no thread starts it by asking

    def in_run(self) -> int:
        return max(self._earlier_phases, self.in_phase())

    def in_phase(self) -> int:
        if self._on_gpu:
            return sum(sys.modules["torch"].cuda.max_memory_allocated(gpu) for gpu in self.gpus)
        with contextlib.suppress(OSError, IndexError):
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def start_phase(self) -> None:
        self._earlier_phases = self.in_run()
        for gpu in self.gpus:
            sys.modules["torch"].cuda.reset_peak_memory_stats(gpu)
        if not self._on_gpu:
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM; see proc(5)
