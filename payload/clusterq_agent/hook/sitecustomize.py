"""Lets the node's agent see where a rank stands. It is first on the rank's PYTHONPATH, so Python runs it at start.

A thread notes the main thread's place five times a second, and once a second writes every thread's stack to a file
in the node's memory. That takes no signal, and works while the rank waits in a collective.

While another thread keeps the GIL, the file grows old. The agent then sends SIGURG to our thread alone, on which
faulthandler writes the stacks. No system call of the program is interrupted, frames cannot change while the GIL is
kept, and a process without a handler ignores SIGURG.

Only built-in modules are imported: any other would take the place of a user's module of the same name. The thread calls
`posix` and `_io`, since a program may put mocks in place of `open` and of the functions of `os`.
"""

import _signal  # type: ignore[import-not-found]
import _stat
import _thread
import atexit
import gc
import marshal
import os
import posix
import sys
from _io import open
from os import environ

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_SAMPLES_A_REPORT = 5
# The agent may miss a report or two.
_SAMPLES_KEPT = 20
_ANY_COPY = "/clusterq_agent/hook"
_MAX_FRAMES = 100
_MAX_THREADS = 16
_MAX_GROUPS = 64
_EINVAL = 22
_PYTHONS_OWN = os.path.dirname(os.__file__)
_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded, use of fork"
# A host thread waits for a GPU's collective only when it next needs a result.
_WAITING_CALLS = (
    b"all_reduce allreduce all_gather allgather reduce_scatter all_to_all broadcast( bcast( barrier( .recv( "
    b".wait( synchronize( .item( .cpu( .tolist( run_backward("
).split()


class _Reporter:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pid = posix.getpid()
        self._main_thread = _thread.get_ident()
        self._samples: list[tuple[int, int, bool]] = []
        self._count = 0
        self._may_signal = False
        self._is_stopped = False
        self._thread_id = 0
        self._waiting_lines: dict[tuple[str, int], bool] = {}
        self._dump = self._create(f"{self._pid}.dump", os.O_APPEND)
        self._dump_identity = _identity(self._dump)
        self._go_on, self._running = _thread.allocate_lock(), _thread.allocate_lock()

    def _create(self, name: str, flag: int) -> int:
        """Open a file for writing. The folder may have been removed, and anyone can make one of that name."""
        try:  # noqa: SIM105
            posix.mkdir(self._folder, 0o700)
        except FileExistsError:
            pass
        folder = posix.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = posix.fstat(folder)
            if status.st_uid != posix.getuid() or status.st_mode & 0o077:
                raise PermissionError(self._folder)
            return posix.open(name, os.O_WRONLY | os.O_CREAT | flag, 0o600, dir_fd=folder)
        finally:
            posix.close(folder)

    def start(self) -> None:
        import faulthandler

        faulthandler.register(_signal.SIGURG, file=self._dump, all_threads=True)
        self._go_on.acquire()
        self._running.acquire()
        has_reported = _thread.allocate_lock()
        has_reported.acquire()
        # The thread inherits this mask, and so never takes a signal that is meant for the program.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, set(range(1, 32)) | set(range(34, 65)))
        try:
            _thread.start_new_thread(self._run, (has_reported,))
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        atexit.register(self._stop)
        # The program may take the GIL with its first line.
        has_reported.acquire(timeout=1)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._excuse_own_thread)
        for name in ("unshare", "setns"):
            if hasattr(os, name):
                setattr(os, name, self._giving_way_to(getattr(os, name)))

    def _giving_way_to(self, call: "Any") -> "Any":
        """Wrap a system call that the kernel refuses to a process with threads. Ours then ends for good."""

        def retrying(*arguments: "Any", **options: "Any") -> "Any":
            try:
                return call(*arguments, **options)
            except OSError as error:
                if error.errno != _EINVAL or not self._stop():
                    raise
            # The kernel counts a thread for a moment after Python has done with it.
            for _ in range(1000):
                if posix.access(f"/proc/self/task/{self._thread_id}", os.F_OK):
                    self._running.acquire(timeout=0.005)
            return call(*arguments, **options)

        return retrying

    def _excuse_own_thread(self) -> None:
        """Keep Python from warning of a fork among threads, unless the program has started one of its own."""
        if sys.version_info < (3, 12) or posix.getpid() != self._pid:
            return
        import re
        import warnings

        # filterwarnings() would make every warning that was shown once show again.
        filters: Any = warnings.filters
        excuse = ("ignore", re.compile(_FORK_WARNING), DeprecationWarning, None, 0)
        if excuse in filters:
            filters.remove(excuse)
        if _thread._count() == 1 and not self._is_stopped:
            filters.insert(0, excuse)

    def _stop(self) -> bool:
        """End the thread before the interpreter is taken apart. Tell whether there was one: a forked child has none."""
        if posix.getpid() != self._pid or self._is_stopped:
            return False
        self._is_stopped = True
        self._go_on.release()
        self._running.acquire(timeout=1)
        return True

    def _run(self, has_reported: "_thread.LockType") -> None:
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {_signal.SIGURG})
        self._look()
        has_reported.release()
        # Uneven pauses, so that the samples do not fall in step with the program's loop.
        while not self._go_on.acquire(timeout=0.1 + 0.2 * (self._count * 0.618034 % 1)):
            self._look()
        try:
            posix.unlink(f"{self._folder}/{self._pid}")
            posix.unlink(f"{self._folder}/{self._pid}.dump")
            posix.rmdir(self._folder)
        except OSError:
            pass
        self._running.release()

    def _look(self) -> None:
        try:
            self._thread_id = self._thread_id or int(posix.readlink("/proc/thread-self").rpartition("/")[2])
            could_signal, self._may_signal = self._may_signal, self._has_own_handler()
            reports = self._count % _SAMPLES_A_REPORT == 0 or could_signal != self._may_signal
            stack, *others = self._stacks(_MAX_THREADS if reports else 0)
            sample = (self._count, hash(tuple(stack)), self._is_waiting(stack[0]))
            self._samples = [*self._samples[-_SAMPLES_KEPT:], sample]
            if reports:
                self._write(stack, others)
        except Exception:  # Nothing of ours may reach the program's log.
            pass
        self._count += 1

    def _stacks(self, other_threads: int) -> "list[Any]":
        """Return the main thread's stack first. A frame keeps its tensors alive, so none is held over a system call."""
        frames = _current_frames()
        del frames[_thread.get_ident()]
        main = frames.pop(self._main_thread)
        return [_stack(frame) for frame in [main, *list(frames.values())[:other_threads]]]

    def _is_waiting(self, frame: "tuple[str, int, str]") -> bool:
        path, line, _ = frame
        if path.endswith("/distributed_c10d.py"):
            return True
        if (path, line) not in self._waiting_lines:
            text = _source_line(path, line).lower()
            # A queue or a child process is waited for in the same words.
            is_python_own = path.startswith(_PYTHONS_OWN) and "-packages/" not in path
            waits = not is_python_own and any(call in text for call in _WAITING_CALLS)
            self._waiting_lines[path, line] = waits
        return self._waiting_lines[path, line]

    def _write(self, stack: "list[Any]", others: "list[Any]") -> None:
        joined_rank, collectives = _collectives()
        report = {
            "pid": self._pid,
            "parent": posix.getppid(),
            "thread_id": self._thread_id,
            "thread": _thread.get_ident(),
            "main_thread": self._main_thread,
            "may_signal": self._may_signal,
            "dump_descriptor": self._dump,
            "ranks": (joined_rank, environ.get("RANK"), environ.get("SLURM_PROCID")),
            "collectives": collectives,
            "samples": self._samples,
            "stack": stack,
            "others": others,
        }
        with open(self._create(f"{self._pid}.new", os.O_TRUNC), "wb") as file:
            # Every Python 3 reads this version, whichever the agent runs on.
            file.write(marshal.dumps(report, 2))
        posix.replace(f"{self._folder}/{self._pid}.new", f"{self._folder}/{self._pid}")

    def _has_own_handler(self) -> bool:
        """Tell whether the program has left both the signal and our descriptor alone."""
        if _signal.getsignal(_signal.SIGURG) != _signal.SIG_DFL:
            return False
        try:
            return _identity(self._dump) == self._dump_identity
        except OSError:
            return False


def _identity(descriptor: int) -> "tuple[int, int]":
    status = posix.fstat(descriptor)
    return status.st_dev, status.st_ino


def _current_frames() -> "dict[int, FrameType]":
    # Python 3.11 can deadlock if it collects garbage inside this call.
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    # No bytecode runs between these calls, so no other thread forks, or looks, while the collector is off.
    call: Any = type(gc.enable).__call__
    results: list[Any] = list(map(call, (gc.disable, sys._current_frames, gc.enable)))
    frames: dict[int, FrameType] = results[1]
    return frames


def _stack(frame: "FrameType | None") -> "list[tuple[str, int, str]]":
    """Return the file, line and function of each frame, innermost first."""
    stack: list[tuple[str, int, str]] = []
    while frame and len(stack) < _MAX_FRAMES:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


def _source_line(path: str, line: int) -> bytes:
    if not posix.access(path, os.R_OK) or not _stat.S_ISREG(posix.stat(path).st_mode):
        return b""
    with open(path, "rb") as file:
        for number, text in enumerate(file, 1):
            if number == line:
                return text
    return b""


def _collectives() -> "tuple[int | None, dict[str, int]]":
    """Return the rank by PyTorch's count, and how many collectives it has begun in each process group."""
    rank, counts = None, {}
    try:
        world = sys.modules["torch.distributed.distributed_c10d"]._world
        rank = world.default_pg.rank()
        for group, name in list(world.pg_names.items())[:_MAX_GROUPS]:
            counts[str(name)] = int(group._get_sequence_number_for_group())
    except (KeyError, AttributeError, RuntimeError):
        # The program has no process group, or its backend keeps no count.
        pass
    return rank, counts


def _run_the_environments_own() -> None:
    """Leave the import path, and run the sitecustomize that this one hides."""
    here = os.path.dirname(__file__)
    position = sys.path.index(here) if here in sys.path else 0
    # A job that another job submitted may have that one's copy too.
    sys.path[:] = [entry for entry in sys.path if entry != here and not entry.endswith(_ANY_COPY)]
    # One that stands before us has run already: it is what started this one.
    machinery = sys.modules["_frozen_importlib_external"]
    spec = machinery.PathFinder.find_spec(__name__, sys.path[position:])
    if spec and spec.loader:
        module = sys.modules["_frozen_importlib"].module_from_spec(spec)
        sys.modules[__name__] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        # This changes nothing at the start, and fails in a subinterpreter, whose process has its thread already.
        _signal.set_wakeup_fd(-1)
        # A job that this one submits with sbatch inherits the variable, and is none of our ranks.
        if f"/clusterq-{environ['SLURM_JOB_ID']}-" in environ["CLUSTERQ_STACKS"]:
            _Reporter(environ["CLUSTERQ_STACKS"] + "-" + environ["SLURMD_NODENAME"]).start()
    except Exception:  # The program runs all the same, without stacks.
        pass
    _run_the_environments_own()
