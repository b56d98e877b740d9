"""Runs one rank with its number in front of each line, as torchrun does and neither DeepSpeed nor Ray does."""

from __future__ import annotations

import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Mapping

from clusterq_launch.task import PROGRAMS_SIGNALS, name_process

_READ_BYTES = 64 * 1024
_POLL_SECONDS = 0.1
# How long a line may wait for its end. A progress bar's last state never gets one.
_UNFINISHED_SECONDS = 2
# A process that the program left behind may keep the pipes open, and go on writing.
_DRAIN_SECONDS = 2
_LINE_END = re.compile(rb"\r*\n|\r+")


class _Stream:
    """Copies one pipe to stdout or stderr, in whole lines, so that those of several ranks do not mix."""

    def __init__(self, target: int, label: bytes) -> None:
        self._target = target
        self._label = label
        self._rest = b""
        self._rest_since = 0.0

    def add(self, data: bytes) -> None:
        *lines, rest = _LINE_END.split(self._rest + data)
        if lines or not self._rest:
            self._rest_since = time.monotonic()
        self._rest = rest
        self._write(lines)

    def finish_line(self, *, only_if_overdue: bool = False) -> None:
        is_overdue = time.monotonic() - self._rest_since > _UNFINISHED_SECONDS or len(self._rest) > 2**20
        if self._rest and (is_overdue or not only_if_overdue):
            self._write([self._rest])
            self._rest = b""

    def _write(self, lines: list[bytes]) -> None:
        # A pipe takes up to PIPE_BUF bytes in one piece, whoever else writes to it.
        batches = [b""]
        for line in lines:
            text = self._label + line + b"\n"
            if len(batches[-1]) + len(text) > select.PIPE_BUF:
                batches.append(b"")
            batches[-1] += text
        # A full disk is no reason to stop the program.
        with suppress(OSError):
            for batch in batches:
                while batch:
                    batch = batch[os.write(self._target, batch) :]


def run_labelled(rank: int, program: list[str], environ: Mapping[str, str]) -> int:
    """Run the program to its end, and return its status as a shell would."""
    received: set[int] = set()
    for number in PROGRAMS_SIGNALS:
        signal.signal(number, lambda number, _: received.add(number))
    label = f"[rank{rank}]:".encode()
    output, errors = _Stream(1, label), _Stream(2, label)
    try:
        process = subprocess.Popen(program, env=environ, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        reason = "command not found" if isinstance(error, FileNotFoundError) else error.strerror
        errors.add(os.fsencode(f"{program[0]}: {reason}\n"))
        return 127
    assert process.stdout
    assert process.stderr
    _copy_until_exit(process, {process.stdout.fileno(): output, process.stderr.fileno(): errors})
    output.finish_line()
    errors.finish_line()

    status = process.wait()
    # Whoever was stopped from outside is not the one that failed.
    if status and signal.SIGTERM not in received:
        errors.add(f"clusterq: the program ended with exitcode: {status}\n".encode())
    return status if status >= 0 else 128 - status


def _copy_until_exit(process: subprocess.Popen[bytes], streams: dict[int, _Stream]) -> None:
    deadline = float("inf")
    while streams and time.monotonic() < deadline:
        has_ended = process.poll() is not None
        ready, _, _ = select.select(list(streams), [], [], _POLL_SECONDS)
        if has_ended and not ready:
            return
        if has_ended:
            deadline = min(deadline, time.monotonic() + _DRAIN_SECONDS)
        for pipe in ready:
            if data := os.read(pipe, _READ_BYTES):
                streams[pipe].add(data)
            else:
                streams.pop(pipe).finish_line()
        for stream in streams.values():
            stream.finish_line(only_if_overdue=True)


def main(program: list[str]) -> None:
    """Run one of DeepSpeed's ranks."""
    name_process("clusterq-launch")
    environ = dict(os.environ)
    # DeepSpeed has numbered the GPUs from 0. Where no cgroup hides them, those may be another job's.
    environ.pop("CUDA_VISIBLE_DEVICES", None)
    if "CLUSTERQ_VISIBLE_DEVICES" in environ:
        environ["CUDA_VISIBLE_DEVICES"] = environ.pop("CLUSTERQ_VISIBLE_DEVICES")
    if place := environ.pop("CLUSTERQ_LOCAL_RANK_AT", ""):
        program[int(place)] += environ["LOCAL_RANK"]
    sys.exit(run_labelled(int(environ["RANK"]), program, environ))
