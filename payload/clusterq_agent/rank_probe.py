"""The agent's end of the hook: which processes are ranks, and where each of them stands."""

import marshal
import os
import re
import signal
import time
from contextlib import suppress
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from clusterq_agent.stack_files import Frame, Stack

# The hook writes once a second.
_STALE_SECONDS = 3.0
_DUMP_POLLS, _DUMP_POLL_SECONDS = 10, 0.02
_DUMP_THREAD = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_DUMP_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")

# The hook gives PyTorch's own number, the launcher's and Slurm's, the surest first.
_FROM_TORCH, _FROM_SLURM = 0, 2

# Processes that are no rank, by a file in their stack.
_HELPERS = re.compile(
    r"/resource_tracker\.py|/compile_worker/|/_utils/worker|/clusterq_launch/"
    r"|/ray/(dashboard/|autoscaler/|_private/(log_monitor|runtime_env/agent/))"
)


class Hooked(NamedTuple):
    """What one process last wrote, as hook/sitecustomize.py lays it out, and what the kernel says of it."""

    path: str
    written: float
    told: Dict[str, Any]
    # The main thread's, from /proc. It is empty if the process is in another PID namespace.
    status: Dict[str, str]

    @property
    def is_stale(self) -> bool:
        return time.time() - self.written > _STALE_SECONDS


class _Claim(NamedTuple):
    """What speaks for a process as a rank. Of several claims to one rank, the least wins."""

    rank: int
    has_not_joined: bool
    is_wrapper: bool
    source: int
    # Of Ray's processes on a node, the driver tells the most, and then a worker that has a task.
    is_ray_worker: bool
    is_idle: bool
    pid: int
    path: str


def is_own_folder(path: str) -> bool:
    """Tell whether only this user can have written there. Anyone can make a folder of that name in /dev/shm."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def read_hooked(path: str) -> Optional[Hooked]:
    """Return None if the process has ended, or is no longer the Python that wrote the file."""
    if not is_own_folder(os.path.dirname(path)):
        return None
    try:
        with open(path, "rb") as file:
            written = os.fstat(file.fileno()).st_mtime
            told = marshal.loads(file.read())
    except (OSError, ValueError, EOFError):
        return None
    hooked = Hooked(path, written, told, _status(told["pid"], told["pid"]))
    # A reused pid, or a process after exec, does not have the hook's thread.
    if hooked.is_stale and not _status(told["pid"], told["thread_id"]):
        return None
    return hooked


def _status(pid: int, thread: int) -> Dict[str, str]:
    try:
        with open(f"/proc/{pid}/task/{thread}/status", "rb") as file:
            text = file.read().decode(errors="replace")
    except OSError:
        return {}
    return dict(re.findall(r"\n(State|SigCgt|voluntary_ctxt_switches):\s*(\w+)", text))


def find_ranks(folder: str) -> Dict[int, str]:
    """Return the file of the process that stands for each rank, and remove those of ended processes.

    A launcher, a wrapper and a data loader's workers are Python too, and inherit the same variables.
    """
    processes = _living_processes(folder)
    parents = {hooked.told["parent"] for hooked in processes}
    best: Dict[int, _Claim] = {}
    for hooked in processes:
        claim = _claim_of(hooked, is_parent=hooked.told["pid"] in parents)
        if claim:
            best[claim.rank] = min(best.get(claim.rank, claim), claim)

    has_joined = any(claim.source == _FROM_TORCH for claim in best.values())
    has_better_than_slurm = any(claim.source != _FROM_SLURM for claim in best.values())
    chosen = {}
    for rank, claim in best.items():
        # Slurm's number of a task that starts the ranks is no rank's.
        is_only_a_task = claim.source == _FROM_SLURM and has_better_than_slurm
        only_starts_ranks = claim.is_wrapper and claim.has_not_joined and has_joined
        if not is_only_a_task and not only_starts_ranks:
            chosen[rank] = claim.path
    return chosen


def _living_processes(folder: str) -> List[Hooked]:
    processes = []
    for name in filter(str.isdigit, os.listdir(folder)):
        path = os.path.join(folder, name)
        hooked = read_hooked(path)
        if hooked:
            processes.append(hooked)
            continue
        for leftover in (path, path + ".dump", path + ".new"):
            with suppress(OSError):
                os.unlink(leftover)
    return processes


def _claim_of(hooked: Hooked, *, is_parent: bool) -> Optional[_Claim]:
    files = [frame[0] for frame in hooked.told["stack"]]
    is_torchrun = any(file.endswith(("/torch/distributed/run.py", "/bin/torchrun")) for file in files)
    if is_torchrun or any(_HELPERS.search(file) for file in files):
        return None
    is_ray_worker = bool(files) and files[-1].endswith("/default_worker.py")
    for source, number in enumerate(hooked.told["ranks"]):
        if str(number).isdecimal():
            return _Claim(
                rank=int(number),
                has_not_joined=source != _FROM_TORCH,
                is_wrapper=is_parent and _waits_for_child(files),
                source=source,
                is_ray_worker=is_ray_worker,
                is_idle=is_ray_worker and len(files) <= 2,
                pid=hooked.told["pid"],
                path=hooked.path,
            )
    return None


def _waits_for_child(files: List[str]) -> bool:
    return any(file.endswith(("/subprocess.py", "/multiprocessing/spawn.py")) for file in files[:6])


def stacks_of(hooked: Hooked) -> Tuple[str, Stack, Tuple[Stack, ...]]:
    """Return a rank's state, its main thread's stack, and its other threads'."""
    stack = _as_stack(hooked.told["stack"])
    others = tuple(map(_as_stack, hooked.told["others"]))
    kernel_state = hooked.status.get("State")
    if kernel_state in ("T", "t"):
        return "stopped", stack, others
    state = "answers"
    if hooked.is_stale:
        state = "silent"
        dumped = _dump(hooked)
        if hooked.told["main_thread"] in dumped:
            state, stack = "holds-gil", dumped.pop(hooked.told["main_thread"])
            dumped.pop(hooked.told["thread"], None)
            others = tuple(dumped.values())
    return "disk-wait" if kernel_state == "D" else state, stack, others


def _as_stack(frames: List[Tuple[str, int, str]]) -> Stack:
    return tuple(Frame(*frame) for frame in frames)


def _dump(hooked: Hooked) -> Dict[int, Stack]:
    """Have faulthandler write the stacks of a process that keeps the GIL, if that is sure to be harmless."""
    pid, thread = hooked.told["pid"], hooked.told["thread_id"]
    status = _status(pid, thread)
    has_handler = int(status.get("SigCgt", "0"), 16) >> (signal.SIGURG - 1) & 1
    # A thread that is not asleep is not waiting for the GIL but for a CPU, and the frames may be changing.
    if not (hooked.told["may_signal"] and has_handler and status["State"] == "S"):
        return {}
    path = hooked.path + ".dump"
    text = ""
    with suppress(OSError):
        if not _has_open(pid, hooked.told["dump_descriptor"], path):
            return {}
        os.truncate(path, 0)
        # Linux hands a signal that is sent to a thread's id to that very thread.
        os.kill(thread, signal.SIGURG)
        for _ in range(_DUMP_POLLS):
            time.sleep(_DUMP_POLL_SECONDS)
            with open(path, errors="replace") as file:
                before, text = text, file.read()
            if text and text == before:
                break
    return parse_dump(text)


def _has_open(pid: int, descriptor: int, path: str) -> bool:
    try:
        return os.path.samefile(f"/proc/{pid}/fd/{descriptor}", path)
    except PermissionError:
        # It is in another container, and the hook's own word has to do.
        return True


def parse_dump(text: str) -> Dict[int, Stack]:
    stacks = {}
    for thread, lines in _DUMP_THREAD.findall(text):
        lines = _ESCAPE.sub(lambda match: chr(int(match.group()[2:], 16)), lines)
        frames = _DUMP_FRAME.findall(lines)
        stacks[int(thread, 16)] = tuple(Frame(file, int(line), name) for file, line, name in frames)
    return stacks
