"""A real terminal with the command in it, as its controlling process."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
from contextlib import contextmanager, suppress

from support.cluster import CLUSTERQ, wait_until

_ESCAPES = re.compile(r"\x1b\[[0-9;?<>=]*[$ ]?[A-Za-z]|\r")


class Terminal:
    def __init__(self, arguments, env):
        self.master, slave = pty.openpty()
        self.resize(30, 160)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *CLUSTERQ, *map(str, arguments)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=os.environ | {"TERM": "xterm", "SHELL": "/bin/bash"} | env,
        )
        os.close(slave)
        self._unseen = b""

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, text):
        os.write(self.master, text.encode())

    @property
    def text(self):
        """What has been printed since the last match."""
        with suppress(OSError):
            while select.select([self.master], [], [], 0)[0] and (chunk := os.read(self.master, 65536)):
                self._unseen += chunk
        return _ESCAPES.sub("", self._unseen.decode(errors="replace"))

    def sees(self, pattern):
        try:
            match = wait_until(lambda: re.search(pattern, self.text), 90)
        except AssertionError:
            raise AssertionError(f"{pattern!r} is not in:\n{self.text[-3000:]}") from None
        self._unseen = match.string[match.end() :].encode()
        return match

    def status(self):
        wait_until(lambda: self.text is not None and self.process.poll() is not None)
        return self.process.returncode

    def hang_up(self):
        os.close(self.master)
        self.master = None


@contextmanager
def in_terminal(*arguments, env=None):
    terminal = Terminal(arguments, env or {})
    try:
        yield terminal
    finally:
        if terminal.master is not None:
            terminal.hang_up()
        with suppress(subprocess.TimeoutExpired):
            terminal.process.wait(30)
        terminal.process.kill()
        terminal.process.wait()
