"""Running a command on the nodes of a running job, beside its own steps.

An overlapping step takes nothing from the job's other steps, and its exit status is not the job's.
"""

import os
import re
import signal
import stat
import subprocess
import sys
import termios
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from clusterq.base.threads import start_thread
from clusterq.slurm import commands
from clusterq.slurm.job_gpus import gpu_options
from clusterq.slurm.jobs import Job
from clusterq.slurm.sbatch import isolated_environ
from clusterq_agent.processes import VISITOR_VARIABLE

_OVERLAP = ("--overlap", "--ntasks-per-node=1", "--mpi=none", "--cpu-bind=none", "--chdir=/", "--quiet")
_LOOK = (
    "--job-name=clusterq-look",
    # It ends even if srun is killed at our timeout.
    "--time=1",
    "--export=ALL",
    # Slurm passes on the lines of several tasks whole only when it labels them.
    "--label",
)
# srun calls it an error when a command's status is not 0, which the status itself says.
_NOISE = re.compile(
    rb"srun: (error: \S+: task 0: (Exited with exit code \d+|Interrupt|Broken pipe)"
    rb"|cluster configuration lacks support for cpu binding)\r?\n"
)
_SECONDS_TO_END = 5


def run_beside(job: Job, argv: Sequence[str], stdin: bytes = b"", nodes: Sequence[str] = ()) -> list[str]:
    """Run it once on each of the job's nodes, with the same input, and return what each printed.

    On only some `nodes` it gets no GPUs, since the job's request may not fit those.
    """
    options = [*_LOOK, "--gres=none"] if nodes else _LOOK
    result = commands.run(*_srun(job, nodes), *options, *argv, environ=_environ(job), stdin=stdin)
    # A long line comes in pieces, each with its task's label.
    printed: dict[str, str] = {}
    for line in result.stdout.splitlines():
        task, _, text = line.partition(": ")
        printed[task] = printed.get(task, "") + text
    return list(printed.values())


def run_attached(
    job: Job, node: str, argv: Sequence[str], variables: Mapping[str, str], *, has_terminal: bool
) -> int:
    """Run it on one node with this process's streams, for as long as it takes. Return its exit status.

    Of this process's environment it gets only PATH. The variables go through no command line.
    """
    exported = ",".join(["PATH", VISITOR_VARIABLE, *variables])
    # Without --disable-status, a first Ctrl-C would only make srun print the step's state.
    options = [
        "--job-name=clusterq-shell",
        f"--export={exported}",
        "--pty" if has_terminal else "--disable-status",
    ]
    # Only the terminal's foreground group may read it, and all of that group get its Ctrl-C.
    reads_terminal = os.isatty(0)
    mode = os.fstat(1).st_mode
    writes_to_pipe = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    with _terminal_restored():
        srun = subprocess.Popen(
            [*_srun(job, [node]), *gpu_options(job, node), *options, *argv],
            env=_environ(job) | dict(variables),
            stdout=subprocess.PIPE if writes_to_pipe else None,
            stderr=subprocess.PIPE,
            process_group=None if reads_terminal else 0,
        )

        def pass_on(number: int, _: object) -> None:
            if not reads_terminal:
                srun.send_signal(number)

        before = signal.signal(signal.SIGINT, pass_on)
        try:
            assert srun.stderr
            reader_left = threading.Event()
            copying = start_thread(lambda: _copy_output(srun, reader_left))
            _copy_errors(srun.stderr, reader_left)
            copying.result()
            status = -signal.SIGPIPE if reader_left.is_set() else srun.wait()
        finally:
            signal.signal(signal.SIGINT, before)
            _end(srun)
    return status if status >= 0 else 128 - status


def _srun(job: Job, nodes: Sequence[str]) -> list[str]:
    count = len(nodes) or job.nodes
    leader, plus, component = job.id.partition("+")
    which = [f"--jobid={leader}", f"--het-group={component}"] if plus else [f"--jobid={job.raw_id}"]
    words = ["srun", *which, *_OVERLAP, f"--nodes={count}", f"--ntasks={count}"]
    if nodes:
        words.append(f"--nodelist={','.join(nodes)}")
    return words


def _environ(job: Job) -> dict[str, str]:
    environ = isolated_environ()
    # It would describe the login node's GPUs, or those of another job.
    environ.pop("CUDA_VISIBLE_DEVICES", None)
    return environ | {VISITOR_VARIABLE: job.raw_id}


def _copy_output(srun: subprocess.Popen[bytes], reader_left: threading.Event) -> None:
    """Pass on what goes to a pipe. If its reader leaves, as `head` does, srun would let the command run on."""
    if not srun.stdout:
        return
    with srun.stdout:
        while chunk := os.read(srun.stdout.fileno(), 65536):
            try:
                while chunk:
                    chunk = chunk[os.write(1, chunk) :]
            except OSError:
                reader_left.set()
                srun.terminate()
                return


def _copy_errors(stream: IO[bytes], reader_left: threading.Event) -> None:
    with stream:
        while chunk := os.read(stream.fileno(), 65536):
            if reader_left.is_set():
                continue
            # The terminal may have hung up.
            with suppress(OSError):
                sys.stderr.buffer.write(_NOISE.sub(b"", chunk))
                sys.stderr.buffer.flush()


def _end(srun: subprocess.Popen[bytes]) -> None:
    """End an srun that is still running. At SIGTERM it kills its own step, and nothing else of the job."""
    srun.terminate()
    try:
        srun.wait(_SECONDS_TO_END)
    except subprocess.TimeoutExpired:
        srun.kill()
        srun.wait()


@contextmanager
def _terminal_restored() -> Iterator[None]:
    """Undo the raw mode in which an srun that is killed leaves the terminal."""
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        yield
    finally:
        with suppress(termios.error):
            if modes and modes != termios.tcgetattr(0):
                termios.tcsetattr(0, termios.TCSANOW, modes)
