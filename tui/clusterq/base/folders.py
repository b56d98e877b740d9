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
