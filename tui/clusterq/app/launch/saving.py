"""Asking where to save a plan."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from clusterq.app.background import in_thread
from clusterq.app.widgets.screens import MainScreen
from clusterq.base.errors import BadInput


async def ask_where_to_save(
    screen: MainScreen, own_file: str, write: Callable[[Path], None], saved: Callable[[str], None]
) -> None:
    """Any file but the one that the plan came from is replaced only at a second Enter. `write` runs on a thread."""
    may_replace = {own_file}

    async def save(typed: str) -> None:
        path = Path(os.path.expanduser(typed.strip()))
        if not path.name:
            raise BadInput("The plan needs a file's name.", "Give one, such as plan.toml.")
        if typed not in may_replace and await in_thread(path.exists):
            may_replace.add(typed)
            raise BadInput(f"{path} exists.", "Press Enter again to replace it.")
        await in_thread(partial(write, path))
        saved(typed)
        screen.app.notify(f"Saved {path}")

    await screen.ask("Save as", "Tokens are left out.", save, value=own_file or "plan.toml")
