"""Completing a path as it is typed. Folders are listed on other threads, since a file server may hang."""

import asyncio
import os
import re
import time
from concurrent.futures import Future
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from textual.suggester import Suggester

from clusterq.base.threads import start_thread

_MOST_ENTRIES = 100_000
_FRESH_SECONDS = 5
# A server that hangs keeps a thread for each folder that is asked for.
_MOST_THREADS = 4
_POLL_SECONDS = 0.01
# The last word of a command, after any `--data=` or `SOURCE:`. A backslash keeps a space in it.
_LAST_WORD = re.compile(r"""(?:\\.|[^\s\\='":])*$""")
_SPECIAL = re.compile(r"""[\s\\'"]""")


class Completion(NamedTuple):
    # The whole text, completed as far as the names agree, or else to the first of them.
    text: str | None = None
    # The names that begin so. A folder's ends in a slash.
    names: tuple[str, ...] = ()


class PathCompleter(Suggester):
    def __init__(self) -> None:
        super().__init__(use_cache=False, case_sensitive=True)
        # Where relative paths start.
        self.folder = ""
        # Whether the text is several words, quoted as in a shell, of which the last is completed.
        self.in_words = False
        self._listings: dict[str, tuple[float, Future[list[str]]]] = {}

    async def get_suggestion(self, value: str) -> str | None:
        return (await self.complete(value)).text

    async def complete(self, typed: str, seconds: float = 10) -> Completion:
        """Return what completes the text, or nothing if its folder takes longer than this to list."""
        path = typed
        if self.in_words:
            word = _LAST_WORD.search(typed)
            path = re.sub(r"\\(.)", r"\1", word[0]) if word else ""
        if not path:
            return Completion()
        folder, slash, start = path.rpartition("/")
        listing, deadline = self._listing(folder + slash), time.monotonic() + seconds
        while listing and not listing.done() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if not listing or not listing.done():
            return Completion()

        names = [name for name in listing.result() if name.startswith(start)]
        if not start:
            names = [name for name in names if not name.startswith(".")]
        if not names or start in names:
            return Completion(None, tuple(names))
        rest = os.path.commonprefix(names).removeprefix(start)  # noqa: RUF071 (names, not paths)
        if start and not rest:
            rest = names[0].removeprefix(start)
        is_quoted = typed.count("'") % 2 or typed.count('"') % 2
        if self.in_words and not is_quoted:
            rest = _SPECIAL.sub(r"\\\g<0>", rest)
        return Completion(typed + rest if rest else None, tuple(names))

    def _listing(self, folder: str) -> Future[list[str]] | None:
        now, key = time.monotonic(), f"{self.folder}\n{folder}"
        for known, (asked, listing) in list(self._listings.items()):
            if listing.done() and now - asked > _FRESH_SECONDS:
                del self._listings[known]
        if key not in self._listings:
            if sum(not listing.done() for _, listing in self._listings.values()) >= _MOST_THREADS:
                return None
            self._listings[key] = (now, start_thread(partial(_names_in, self.folder, folder)))
        return self._listings[key][1]


def _names_in(base: str, folder: str) -> list[str]:
    names = []
    try:
        with os.scandir(Path(os.path.expanduser(base), os.path.expanduser(folder))) as entries:
            for entry in islice(entries, _MOST_ENTRIES):
                # A name with a control character could not be shown in a field.
                if entry.name.isprintable():
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    names.append(f"{entry.name}/" if is_folder else entry.name)
    except (OSError, ValueError):
        return []
    return sorted(names)
