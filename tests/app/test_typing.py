"""Keys and pastes as terminals really deliver them."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import pytest
from textual import events

from clusterq.app.application import ClusterqApp
from clusterq.app.launch.unsent import unsent_path
from support.app import using
from support.app_data import FixedSources
from support.cluster import CLUSTERQ, slurm, wait_until


@contextmanager
def in_a_terminal(ready=b"read with"):
    """Gives the process, a way to type in one write, and a test of what has been drawn."""
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (24, 80))
    modes, drawn = termios.tcgetattr(slave), bytearray()

    def draws(text):
        with suppress(OSError):
            while select.select([master], [], [], 0)[0]:
                drawn.extend(os.read(master, 65536))
        return text in drawn

    app = subprocess.Popen(CLUSTERQ, stdin=slave, stdout=slave, stderr=slave)
    try:
        wait_until(lambda: draws(ready))
        yield app, lambda keys: os.write(master, keys), draws
        assert app.poll() is None or termios.tcgetattr(slave) == modes
        assert drawn.count(b"\x1b[?1049h") == 1
    finally:
        app.kill()
        os.close(master)
        os.close(slave)


@pytest.mark.parametrize("ending", ["q", signal.SIGHUP])
def test_keys_that_arrive_at_once_act_in_order_and_the_plan_outlives_the_app(sandbox, ending):
    with in_a_terminal() as (app, send, draws):
        send(b"1sorg/kx\x7feepme3\ry")
        wait_until(lambda: draws(b"Copied the script"))
        if ending == "q":
            send(b"q")
        else:
            app.send_signal(ending)
        wait_until(lambda: draws(b"") and app.poll() is not None)
    assert app.returncode == (0 if ending == "q" else -ending)
    assert 'model = "org/keepme3"' in unsent_path().read_text()


def test_keys_typed_at_the_first_sight_of_a_job_are_kept_and_the_terminal_is_left_as_it_was(sandbox):
    slurm("sbatch", "--hold", "-J", "early\x1b]0;bird", "--wrap", "true")
    with in_a_terminal(b"early") as (app, send, draws):
        send(b"/earl\r ")
        wait_until(lambda: draws(b"1 selected") and draws(b"1 match earl"))
        send(b"q")
        wait_until(lambda: draws(b"\x1b[?1049l") and app.poll() is not None)
        assert not draws(b"\x1b]0;bird")


def test_the_first_paint_needs_no_textual():
    program = (
        "import sys, clusterq.app.main, clusterq.app.first_paint, clusterq.app.settings; print(*sys.modules)"
    )
    imported = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert not {"textual", "rich.console", "asyncio", "pydantic"} & set(imported.split())


async def test_a_paste_of_several_lines_is_joined_and_tab_leaves_a_prompt():
    async with using(ClusterqApp(FixedSources())) as user:
        await user.press("slash")
        user.app.post_message(events.Paste("fine \\\n  state:r\n"))
        await user.sees("1 match fine state:r")
        await user.press("tab")
        await user.stops_seeing("Words that must all match")
