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
    processes = []
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        hooked = read_hooked(path) if name.isdigit() else None
        if hooked:
            processes.append(hooked)
        elif name.isdigit():
            for leftover in (path, path + ".dump", path + ".new"):
                with suppress(OSError):
                    os.unlink(leftover)
    parents = {hooked.told["parent"] for hooked in processes}
    best: Dict[int, Tuple[Any, ...]] = {}
    for hooked in processes:
        files = [frame[0] for frame in hooked.told["stack"]]
        if any(file.endswith(("/torch/distributed/run.py", "/bin/torchrun")) for file in files):
            continue
        is_wrapper = hooked.told["pid"] in parents and _waits_for_child(files)
        is_helper = any(_HELPERS.search(file) for file in files)
        # Of Ray's processes on a node, the driver tells the most, and then a worker that has a task.
        is_ray_worker = bool(files) and files[-1].endswith("/default_worker.py")
        is_idle = is_ray_worker and len(files) <= 2
        # The numbers are PyTorch's own, the launcher's and Slurm's, the surest first.
        for source, number in enumerate(hooked.told["ranks"]):
            if str(number).isdecimal() and not is_helper:
                has_not_joined = source > 0
                order = (is_ray_worker, is_idle, hooked.told["pid"])
                merit = (has_not_joined, is_wrapper, source, order, hooked.path)
                best[int(number)] = min(best.get(int(number), merit), merit)
                break
    # Slurm's number of a task that starts the ranks is no rank's.
    has_better = any(merit[2] < 2 for merit in best.values())
    has_joined = any(not merit[0] for merit in best.values())
    chosen = {}
    for rank, (_, is_wrapper, source, _, path) in best.items():
        if not (source == 2 and has_better) and not (is_wrapper and source and has_joined):
            chosen[rank] = path
    return chosen


def _waits_for_child(files: List[str]) -> bool:
    return any(file.endswith(("/subprocess.py", "/multiprocessing/spawn.py")) for file in files[:6])


def stacks_of(hooked: Hooked) -> Tuple[str, Stack, Tuple[Stack, ...]]:
    """Return a rank's state, its main thread's stack, and its other threads'."""
    stack = _as_stack(hooked.told["stack"])
    others = tuple(map(_as_stack, hooked.told["others"]))
    kernel_state = hooked.status.get("State")
    if kernel_state in ("T", "t"):
        return "stopped", stack, others
    if not hooked.is_stale:
        return "disk-wait" if kernel_state == "D" else "answers", stack, others
    dumped = _dump(hooked)
    if hooked.told["main_thread"] not in dumped:
        return "disk-wait" if kernel_state == "D" else "silent", stack, others
    stack = dumped.pop(hooked.told["main_thread"])
    dumped.pop(hooked.told["thread"], None)
    return "disk-wait" if kernel_state == "D" else "holds-gil", stack, tuple(dumped.values())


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
