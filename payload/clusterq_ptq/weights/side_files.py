"""The files beside the weights that a server needs."""

import shutil
from pathlib import Path

SIDE_FILE_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken")


def side_files(model_folder: Path) -> list[str]:
    found = {path.name for pattern in SIDE_FILE_PATTERNS for path in model_folder.glob(pattern)}
    return sorted(name for name in found if not name.endswith(".index.json") and not name.startswith("."))


def copy_missing_side_files(source: Path, folder: Path) -> None:
    """ModelOpt only warns when it cannot copy one, and copies none for TensorRT-LLM."""
    for name in side_files(source):
        if not (folder / name).exists():
            shutil.copyfile(source / name, folder / name)
