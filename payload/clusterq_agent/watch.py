"""The agent's watch over its node's ranks. It reports when asked, twice a minute, and through a standstill."""

import glob
import os
import shutil
import time
from contextlib import suppress
from typing import Dict, List, Tuple

from clusterq_agent import files, judge, stack_files
from clusterq_agent.node import Node
from clusterq_agent.pace import LogTail, PaceKeeper
from clusterq_agent.rank_history import RankHistory
from clusterq_agent.rank_probe import Hooked, find_ranks, is_own_folder, read_hooked, stacks_of
from clusterq_agent.stack_files import Frame, NodeReport, RankReport

_TICK_SECONDS = 1.0
_REPORT_SECONDS = 30
_FIND_SECONDS = 5
# A collective's timeout may be short, so a standstill is recorded long before it counts as a hang.
_FIRST_RECORD_SECONDS = (4, 30)
_WATCHFUL_SECONDS = 10
_ATTEMPTS_KEPT = 3
_LEFTOVER_SECONDS = 3600
_MAX_ASKS = 32


def _hook_folder(node: Node) -> str:
    """Return where the node's ranks write, as hook/sitecustomize.py works it out."""
    return os.environ.get("CLUSTERQ_STACKS", "/dev/null/none") + "-" + node.host


def remove_hook_files(node: Node) -> None:
    shutil.rmtree(_hook_folder(node), ignore_errors=True)


def _remove_leftovers(folder: str) -> None:
    """Remove the hook files of this user's earlier jobs, whose agents Slurm killed before they could."""
    for path in glob.glob(os.path.join(os.path.dirname(folder), "clusterq-[0-9]*-[0-9]*-*")):
        with suppress(OSError):
            status = os.lstat(path)
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _LEFTOVER_SECONDS:
                shutil.rmtree(path)


class Watch:
    def __init__(self, node: Node) -> None:
        self._host = node.host
        self._is_first = node.host == os.environ.get("CLUSTERQ_FIRST_NODE")
        self._hooks = _hook_folder(node)
        self._hang_seconds = float(os.environ.get("CLUSTERQ_HANG_SECONDS", 0))
        run_dir, task, restarts = node.run_dir, node.array_task, node.restarts
        self._folder = stack_files.attempt_folder(run_dir, task, restarts)
        self._has_folders = False
        logs = []
        if self._is_first:
            logs = os.environ.get("CLUSTERQ_LOGS", "").splitlines()
            oldest = stack_files.attempt_folder(run_dir, task, restarts - _ATTEMPTS_KEPT)
            shutil.rmtree(oldest, ignore_errors=True)
        _remove_leftovers(self._hooks)
        self._log = LogTail(logs)
        self._keeper = PaceKeeper(time.monotonic())
        self._paths: Dict[int, str] = {}
        self._hooked: Dict[int, Hooked] = {}
        self._histories: Dict[int, RankHistory] = {}
        self._collectives: Dict[int, Dict[str, int]] = {}
        self._answered: Tuple[str, ...] = ()
        self._next_find = self._next_report = self._next_record = self._recorded = 0.0
        self._in_slow_work = self._has_lost_a_rank = False
        self._last_tick = time.monotonic()

    def tick(self) -> float:
        """Do one round, and return the seconds until the next."""
        now = time.monotonic()
        if now - self._last_tick > _REPORT_SECONDS:
            # The job was suspended, and this process with it.
            self._keeper.last_advance += now - self._last_tick
        self._last_tick = now
        if not self._has_folders:
            for name in (stack_files.ASKS, stack_files.NOW, stack_files.STALL):
                os.makedirs(os.path.join(self._folder, name), exist_ok=True)
            self._has_folders = True
        asks = tuple(sorted(os.listdir(os.path.join(self._folder, stack_files.ASKS)))[-_MAX_ASKS:])
        is_asked = not set(asks) <= set(self._answered)
        if is_asked or now >= self._next_find:
            self._find_ranks(now)
        self._observe(now)

        pace = self._keeper.pace(now)
        soonest, latest = _FIRST_RECORD_SECONDS
        stands_still = pace.quiet >= min(max(2 * pace.longest_pause, soonest), latest)
        records = stands_still and now >= self._next_record
        if not (is_asked or records or now >= self._next_report):
            return _TICK_SECONDS
        self._answered = asks
        report = NodeReport(self._host, time.time(), pace, self._rank_reports(), asks)
        stack_files.write_report(os.path.join(self._folder, stack_files.NOW), report)
        self._next_report = now + _REPORT_SECONDS
        if records:
            self._record(report, now)
        return _TICK_SECONDS

    def _find_ranks(self, now: float) -> None:
        self._next_find = now + (_FIND_SECONDS if self._paths else 0)
        with suppress(OSError):
            if is_own_folder(self._hooks):
                # The folder is in use, even if every rank is stopped.
                os.utime(self._hooks)
                self._paths = find_ranks(self._hooks)

    def _observe(self, now: float) -> None:
        began_collective = False
        before, self._hooked = self._hooked, {}
        for rank, path in self._paths.items():
            hooked = read_hooked(path)
            if not hooked:
                continue
            self._hooked[rank] = hooked
            switches = int(hooked.status.get("voluntary_ctxt_switches", 0))
            self._histories.setdefault(rank, RankHistory()).observe(hooked.told["samples"], switches)
            counts = hooked.told["collectives"]
            if counts:
                began_collective |= counts != self._collectives.get(rank)
                self._collectives[rank] = counts
        self._has_lost_a_rank |= bool(before.keys() - self._hooked.keys())

        if self._keeper.observe(now, self._log.new_lines(), began_collective, self._in_slow_work):
            pace = self._keeper.pace(now)
            is_ordinary = pace.has_started and not pace.doing and not self._in_slow_work
            for history in self._histories.values():
                history.end_step(is_ordinary=is_ordinary)
            if self._next_record:
                # The standstill is over, and nobody is to go on believing in it.
                self._next_report = now
            self._has_lost_a_rank = self._in_slow_work = False
            self._next_record = 0.0
        if before and not self._hooked:
            self._keeper.end_program()
        if not self._in_slow_work:
            self._in_slow_work = any(map(_is_in_slow_work, self._hooked.values()))

    def _rank_reports(self) -> List[RankReport]:
        reports = []
        for rank, history in sorted(self._histories.items()):
            hooked = self._hooked.get(rank)
            if not hooked:
                # Only one that the others may be waiting for is worth naming.
                if rank in self._collectives:
                    reports.append(RankReport(rank, self._host, state="exited", motion="still"))
                continue
            state, stack, others = stacks_of(hooked)
            counts = hooked.told["collectives"]
            is_running = hooked.status.get("State") == "R"
            motion = history.motion(counts_collectives=bool(counts), is_running=is_running)
            waits = history.waits
            if hooked.is_stale:
                motion, waits = "still", False
            elif state == "disk-wait" and motion != "still":
                # Any program that reads files is in that state now and then.
                state = "answers"
            share = history.wait_share()
            reports.append(RankReport(rank, self._host, stack, state, motion, waits, counts, share, others))
        return reports

    def _record(self, report: NodeReport, now: float) -> None:
        """Keep a standstill's stacks for later, and say so if the plan wants a hung job ended."""
        pace = report.pace
        is_decisive = pace.quiet < 2 * judge.HANG_SECONDS
        self._next_record = now + min(pace.quiet / 2, _WATCHFUL_SECONDS if is_decisive else _REPORT_SECONDS)
        # Once a timeout has begun to end the ranks, the earlier record is the one that tells why.
        is_first = self._recorded < self._keeper.last_advance
        if self._hooked and (is_first or not self._has_lost_a_rank):
            stack_files.write_report(os.path.join(self._folder, stack_files.STALL), report)
            self._recorded = now
        if self._is_first and 0 < self._hang_seconds <= pace.quiet:
            stall = judge.find_stall(stack_files.read_reports(os.path.join(self._folder, stack_files.NOW)))
            if stall and stall.is_beyond_doubt(self._hang_seconds):
                files.replace(os.path.join(self._folder, stack_files.HUNG), "")


def _is_in_slow_work(hooked: Hooked) -> bool:
    return bool(judge.slow_work(tuple(Frame(*frame) for frame in hooked.told["stack"])))
