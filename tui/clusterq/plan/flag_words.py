"""Changes to a plan, as the flags that would make them."""

from collections.abc import Mapping
from typing import Any

from clusterq.plan.flags import PANELS


def flag_words(changes: Mapping[str, Any]) -> list[str]:
    """Return the words of a command line for these dotted keys."""
    spellings = {}
    for flags in PANELS.values():
        for flag in flags:
            spellings[flag.key] = flag.spellings.split()[0]
    words = []
    for key, value in changes.items():
        if isinstance(value, bool):
            # A switch is spelled --on/--off.
            on_and_off = spellings[key].split("/")
            words.append(on_and_off[0] if value else on_and_off[1])
        elif key != "command":
            items = value if isinstance(value, list) else [value]
            words += [f"{spellings[key]}={item}" for item in items]
    if "command" in changes:
        words += ["--", *changes["command"]]
    return words
