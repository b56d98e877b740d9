"""Where clusterq keeps things, following the XDG variables."""

from pathlib import Path

from platformdirs import PlatformDirs

_DIRS = PlatformDirs("clusterq", multipath=True)


def cache_dir() -> Path:
    return _DIRS.user_cache_path


def state_dir() -> Path:
    return _DIRS.user_state_path


def config_dirs() -> list[Path]:
    """Return the user's configuration folder, and then those of the machine."""
    return list(_DIRS.iter_config_paths())


def make_own_folder(folder: Path) -> None:
    """Make a folder and its parents. Under umask 002, the group could swap the scripts and profiles in them."""
    if not folder.is_dir():
        make_own_folder(folder.parent)
        folder.mkdir(mode=0o755, exist_ok=True)
