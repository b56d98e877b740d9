"""The hook in real processes, and the agent's probe of them. Asking must never harm a program."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from clusterq_agent import rank_probe, stack_files
from clusterq_agent.node import Node
from clusterq_agent.watch import Watch
from support.cluster import wait_until

HOOK = Path(rank_probe.__file__).with_name("hook")
FOLDER = "clusterq-7-1-n1"
# A call into C that keeps the GIL, and that a signal would cut short.
KEEP_GIL = "import ctypes\ndef kept():\n    print(ctypes.PyDLL(None).poll((ctypes.c_int * 2)(0, 1), 1, -1))\nkept()\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rank_probe, "_STALE_SECONDS", 1.5)
    started = []

    def start(program, path=(HOOK,), **variables):
        Path("program.py").write_text(program)
        job = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "CLUSTERQ_STACKS": f"{tmp_path}/clusterq-7-1"}
        variables = {"RANK": "3", **job, **variables}
        environment = os.environ | variables | {"PYTHONPATH": ":".join(map(str, path))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen([sys.executable, "program.py"], env=environment, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def look(rank=3):
    """The rank's state and its innermost function."""
    path = Path(FOLDER).exists() and rank_probe.find_ranks(FOLDER).get(rank)
    hooked = path and rank_probe.read_hooked(path)
    if not hooked:
        return None
    state, stack, _ = rank_probe.stacks_of(hooked)
    return state, stack[0].function


def finish(process):
    output, _ = process.communicate("\n", timeout=60)
    assert process.returncode == 0, output
    return output


def test_a_waiting_rank_answers_and_a_stopped_one_is_reported(start):
    process = start("def waiting():\n    input()\nwaiting()\n")
    wait_until(lambda: look() == ("answers", "waiting"))
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: look() == ("stopped", "waiting"))
    process.send_signal(signal.SIGCONT)
    assert finish(process) == ""
    assert not Path(FOLDER).exists()


def test_a_rank_that_keeps_the_gil_is_seen_and_its_system_call_is_not_interrupted(start):
    process = start(KEEP_GIL)
    for _ in range(3):
        wait_until(lambda: look() == ("holds-gil", "kept"))
    assert finish(process) == "1\n"


@pytest.mark.parametrize(
    "setup",
    [
        "import signal; signal.signal(signal.SIGURG, signal.SIG_DFL)",
        "import marshal, os, signal, time; signal.signal(signal.SIGURG, lambda *_: print('signalled'))\n"
        "while marshal.load(open(f'clusterq-7-1-n1/{os.getpid()}', 'rb'))['may_signal']: time.sleep(0.1)",
        "import os; os.closerange(3, 50); files = [open('own', 'a') for _ in range(9)]",
    ],
    ids=["resets the signal", "has its own handler", "reuses the descriptor"],
)
def test_no_signal_goes_to_a_program_that_has_undone_the_hook(start, setup):
    Path("own").touch()
    process = start(f"{setup}\nopen('ready', 'w').close()\n{KEEP_GIL}")
    wait_until(Path("ready").exists)
    wait_until(lambda: (found := look()) and found[0] == "silent")
    assert finish(process) == "1\n"
    assert Path("own").read_text() == ""


def test_a_process_that_has_become_another_program_is_left_alone(start):
    process = start("import os\ninput()\nos.execvp('sh', ['sh', '-c', 'trap \"echo hit\" URG; read x'])\n")
    wait_until(look)
    process.stdin.write("\n")
    process.stdin.flush()
    wait_until(lambda: not look())
    assert finish(process) == ""


def test_a_blocked_signal_waits_for_the_program_and_a_fork_ends_at_once(start):
    program = (
        "import os, signal, sys\nsignal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})\n"
        "os.kill(os.getpid(), signal.SIGUSR1)\nif not os.fork(): sys.exit()\n"
        "print(os.wait()[1], signal.sigwait({signal.SIGUSR1}).name)\n"
    )
    assert finish(start(program)) == "0 SIGUSR1\n"


def test_the_rank_is_the_program_that_a_wrapper_starts(start):
    Path("inner.py").write_text("def training():\n    input()\ntraining()\n")
    process = start("import subprocess, sys\nsubprocess.run([sys.executable, 'inner.py'])\n")
    wait_until(lambda: look() == ("answers", "training"))
    finish(process)


def test_other_sitecustomizes_run_once_and_the_hook_leaves_no_trace(start, tmp_path):
    from clusterq.sandbox import sitecustomize as chaining

    for name, text in (("own", "print('own')\nVALUE = 1\n"), ("site", Path(chaining.__file__).read_text())):
        Path(name).mkdir()
        Path(name, "sitecustomize.py").write_text(text)
    own, site = tmp_path / "own", tmp_path / "site"
    program = f"import sys\nprint({str(HOOK)!r} in sys.path)\n"
    for path in ((HOOK, site, own), (site, HOOK, own)):
        assert finish(start(program, path)) == "own\nFalse\n"
    assert finish(start("import sitecustomize\nprint(sitecustomize.VALUE)", (HOOK, own))) == "own\n1\n"


def test_the_program_runs_where_the_hook_cannot_write(start):
    assert finish(start("print('ran')", CLUSTERQ_STACKS="/dev/null/clusterq-7-1")) == "ran\n"


def test_a_job_that_a_job_submitted_has_one_thread_or_none(start, tmp_path):
    earlier = shutil.copytree(HOOK, tmp_path / "payload/clusterq_agent/hook")
    program = "import _thread\nprint(_thread._count())"
    assert finish(start(program, (HOOK, earlier))) == "1\n"
    assert finish(start(program, SLURM_JOB_ID="8")) == "0\n"


def test_a_folder_that_others_can_write_to_is_neither_written_nor_read(start):
    process = start(
        "import gc, sitecustomize as hook\n"
        "(reporter,) = [item for item in gc.get_objects() if type(item) is hook._Reporter]\n"
        "input()\ntry: reporter._write([], [])\nexcept PermissionError: print('refused')\n"
    )
    wait_until(look)
    Path(FOLDER).chmod(0o777)
    assert rank_probe.read_hooked(f"{FOLDER}/{process.pid}") is None
    assert finish(process) == "refused\n"


@pytest.mark.parametrize("has_own_thread", [False, True])
def test_only_the_programs_own_threads_make_a_fork_warn(start, has_own_thread):
    # An older Python has no such warning, so there the program gives it in the words of 3.12.
    program = f"""\
import os, sys, threading, warnings
if {has_own_thread}: threading.Thread(target=threading.Event().wait, daemon=True).start()
is_old = sys.version_info < (3, 12)
sys.version_info = max(tuple(sys.version_info), (3, 12))
if not os.fork(): os._exit(0)
if is_old: warnings.warn("This process (pid=1) is multi-threaded, use of fork() may lead to", DeprecationWarning)
"""
    assert ("multi-threaded" in finish(start(program))) == has_own_thread


def test_mocks_get_none_of_the_hooks_calls(start):
    process = start(
        "from unittest import mock\ndef mocked():\n    input()\n"
        "seen = mock.MagicMock()\n"
        "of_os = dict.fromkeys('open close stat fstat replace readlink getppid environ'.split(), seen)\n"
        "with mock.patch('builtins.open', seen), mock.patch.multiple('os', **of_os): mocked()\n"
        "print(len(seen.mock_calls))\n"
    )
    wait_until(lambda: look() == ("answers", "mocked"))
    assert finish(process) == "0\n"


def test_the_thread_gives_way_to_unshare(start):
    # Python has os.unshare from 3.12. CLONE_THREAD needs no privilege, and is refused among threads.
    Path("sitecustomize.py").write_text(f"""\
import ctypes, os
def unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags): raise OSError(ctypes.get_errno(), "")
os.unshare = getattr(os, "unshare", unshare)
__file__ = {str(HOOK / "sitecustomize.py")!r}
exec(open(__file__).read())
""")
    program = "import _thread, os\nprint(_thread._count())\nos.unshare(0x10000)\nprint(_thread._count())"
    assert finish(start(program, (Path.cwd(), HOOK))) == "1\n0\n"


def test_a_subinterpreter_gets_the_environments_sitecustomize_and_no_thread(start):
    pytest.importorskip("_testcapi")
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('own', flush=True)")
    inner = "import _thread; print(_thread._count(), flush=True)"
    process = start(
        f"import _testcapi\n_testcapi.run_in_subinterp({inner!r})", (HOOK, Path("own").absolute())
    )
    assert finish(process) == "own\nown\n0\n"


def test_the_steps_of_a_program_that_has_ended_say_nothing_of_the_next(start, tmp_path, monkeypatch):
    job = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "CLUSTERQ_FIRST_NODE": "n1", "CLUSTERQ_LOGS": "log"}
    for name, value in {**job, "CLUSTERQ_STACKS": f"{tmp_path}/clusterq-7-1"}.items():
        monkeypatch.setenv(name, value)
    Path("log").touch()
    watch, attempt = Watch(Node("run")), Path(stack_files.attempt_folder("run", "", 0))
    watch.tick()

    def has_started(ask):
        (attempt / stack_files.ASKS / ask).touch()
        watch.tick()
        return stack_files.read_reports(str(attempt / stack_files.NOW))[0].pace.has_started

    process = start("input()")
    wait_until(look)
    Path("log").write_text("step 1\nstep 2\n")
    assert has_started("first")
    finish(process)
    assert not has_started("second")
