"""Turning the signals that end a session into an exception, so that an allocation is released on the way out."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_ENDINGS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT)


class Signalled(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Endings:
    """While it is entered, the first of those signals raises Signalled, and later ones do nothing."""

    def __enter__(self) -> "Endings":
        self._caught: int | None = None
        self._is_deferring = False
        # Under nohup, the signal stays ignored.
        heeded = [number for number in _ENDINGS if signal.getsignal(number) != signal.SIG_IGN]
        self._before = {number: signal.signal(number, self._catch) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _catch(self, number: int, _: object) -> None:
        if self._caught is None:
            self._caught = number
            if not self._is_deferring:
                raise Signalled(number)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Let a call to Slurm finish first. Its command inherits the mask, and so outlives a Ctrl-C too."""
        caught_before, self._is_deferring = self._caught, True
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._is_deferring = False
        if self._caught and not caught_before:
            raise Signalled(self._caught)
