"""The user's theme, keys and columns, from app.toml. Textual is imported only to check its own names."""

import os
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clusterq.app.jobs.columns import COLUMNS
from clusterq.base.errors import BadInput, did_you_mean
from clusterq.base.files import read_user_text, write_atomically
from clusterq.base.folders import config_dirs

DARK_THEME, LIGHT_THEME = "clusterq-dark", "clusterq-light"

_SAVING = threading.Lock()


@dataclass(frozen=True)
class Settings:
    theme: str = DARK_THEME
    keys: dict[str, str] = field(default_factory=dict)
    # Those of the job list. None: as many of the usual ones as fit.
    columns: tuple[str, ...] | None = None


def settings_path() -> Path:
    return config_dirs()[0] / "app.toml"


def load_settings() -> Settings:
    path = settings_path()
    # Some terminals name their background here; 7 and 15 are white.
    theme = LIGHT_THEME if os.environ.get("COLORFGBG", "").endswith((";7", ";15")) else DARK_THEME
    if not path.exists():
        return Settings(theme)
    from clusterq.base.toml import parse_toml

    try:
        stored = parse_toml(read_user_text(path, "settings file"))
    except ValueError as error:
        raise BadInput(f"{path} is not valid TOML: {error}.", "Fix it, or delete it.") from error
    theme, tables = str(stored.pop("theme", theme)), stored.pop("keys", {})
    columns = stored.pop("columns", None)
    if stored or not isinstance(tables, dict):
        unknown = next(iter(stored), "keys")
        raise BadInput(f"{path} has an unknown key, {unknown}.", "Use theme, columns and [keys].")
    if theme not in (DARK_THEME, LIGHT_THEME):
        _require_built_in(theme, path)
    return Settings(theme, _keys(tables, path) if tables else {}, _columns(columns, path))


def _require_built_in(theme: str, path: Path) -> None:
    from textual.theme import BUILTIN_THEMES

    if theme not in BUILTIN_THEMES:
        themes = [DARK_THEME, LIGHT_THEME, *BUILTIN_THEMES]
        raise BadInput(
            f"{path} names no theme: {theme}.", f"{did_you_mean(theme, themes)}There are {', '.join(themes)}."
        )


def _columns(names: object, path: Path) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not isinstance(names, list):
        raise BadInput(
            f"{path} gives no list of columns.", 'Write it as columns = ["name", "state", "loss"].'
        )
    for name in map(str, names):
        if name not in COLUMNS:
            raise BadInput(
                f"{path} names no column: {name}.",
                f"{did_you_mean(name, COLUMNS)}There are {', '.join(COLUMNS)}.",
            )
    return tuple(dict.fromkeys(names))


def _keys(tables: dict[str, object], path: Path) -> dict[str, str]:
    from clusterq.app.keys import KEYS

    keys: dict[str, Any] = {}
    for name, value in tables.items():
        # Without quotes, TOML reads job.cancel as a table.
        if isinstance(value, dict):
            keys |= {f"{name}.{action}": item for action, item in value.items()}
        else:
            keys[name] = value
    for name, value in keys.items():
        if name not in KEYS:
            raise BadInput(
                f"{path} remaps {name}, which is no key's id.",
                f"{did_you_mean(name, KEYS)}docs/keys.md lists them.",
            )
        if not isinstance(value, str) or not all(map(_is_key, value.split(","))):
            raise BadInput(f"{path} gives {name} no key: {value!r}.", 'Write it as "x" or "x,ctrl+x,f2".')
    return {name: value.replace(" ", "") for name, value in keys.items()}


def _is_key(text: str) -> bool:
    """Tell whether this is a character or a key's name, after any modifiers such as `ctrl+`."""
    from textual.keys import Keys

    from clusterq.app.keys import KEYS

    name = text.strip().rpartition("+")[2]
    known = {key.value for key in Keys}
    for spec in KEYS.values():
        known.update(spec.keys.split(","))
    return len(name) == 1 or name in known


def save_setting(name: str, value: str | tuple[str, ...] | None) -> None:
    """Change one setting, or with None remove it, and leave the rest of the file as the user wrote it."""
    import tomlkit

    path = settings_path()
    with _SAVING:
        document = tomlkit.parse(read_user_text(path, "settings file") if path.exists() else "")
        if value is None:
            document.pop(name, None)
        else:
            document[name] = value
        write_atomically(path, tomlkit.dumps(document))
