"""What becomes of a key that app.toml gives a second meaning on one screen."""

from collections.abc import Mapping
from itertools import combinations

from textual.keys import format_key

from clusterq.app.job.tabs import TABS
from clusterq.app.keys import KEYS, ids_in

# The ids, or their beginnings, that lose their default key without a word. Every new id belongs here.
_GIVE_WAY = tuple(
    """
    tab. stages. compare. diff. app.usage cluster.shell launch.again
    job.after job.chain job.change job.shell jobs.columns jobs.compare jobs.rerun_failed
    """.split()
)


def _ids_on_job_screen() -> list[str]:
    """Return the ids of the keys that work in every tab. Inside a tab, its own keys go before these."""
    return ids_in("app", "move", "sideways", "log", "job", "tab")


def _keys_of(key_id: str, remapped: Mapping[str, str]) -> set[str]:
    keys = remapped.get(key_id, KEYS[key_id].keys)
    return {format_key(key) for key in keys.split(",")}


def _ids_by_screen() -> list[list[str]]:
    return [
        ids_in("app", "move", "sideways", "cluster"),
        ids_in("app", "move", "launch"),
        ids_in("app", "move", "stages"),
        ids_in("app", "move", "jobs", "job"),
        ids_in("app", "move", "sideways", "compare"),
        [*ids_in("app", "move", "sideways", "diff"), "compare.back"],
        _ids_on_job_screen(),
        *(list(tab.own_keys) for tab in TABS.values()),
    ]


def given_up(remapped: Mapping[str, str]) -> set[str]:
    """Return the ids whose default key app.toml uses for something else on one of their screens.

    The user's choice wins, so that adding a key never spoils anyone's settings.
    """
    without_key = set()
    for ids in _ids_by_screen():
        taken: set[str] = set()
        for key_id in remapped.keys() & ids:
            taken |= _keys_of(key_id, remapped)
        for key_id in ids:
            if key_id.startswith(_GIVE_WAY) and key_id not in remapped and _keys_of(key_id, {}) & taken:
                without_key.add(key_id)
    return without_key


def clashes(remapped: Mapping[str, str]) -> list[str]:
    """Return a sentence for each key that has come to mean two things on one screen."""
    without_key = given_up(remapped)
    sentences = {}
    for ids in _ids_by_screen():
        for first, second in combinations(ids, 2):
            pair = {first, second}
            if pair & without_key or not pair & remapped.keys():
                continue
            if shared := _keys_of(first, remapped) & _keys_of(second, remapped):
                sentences[first, second] = (
                    f"{min(shared)!r} is the key of both {first} and {second}; remap one in app.toml."
                )
    return list(sentences.values())
