"""A patch in colour."""

from clusterq.base.text import printable

_STYLES = (
    ("diff ", "bold"),
    ("+++ ", "bold"),
    ("--- ", "bold"),
    ("index ", "dim"),
    ("@@", "cyan"),
    ("+", "green"),
    ("-", "red"),
)


def patch_line(line: str) -> tuple[str, str]:
    """Return the line, with nothing that could move the cursor, and its style."""
    style = next((style for start, style in _STYLES if line.startswith(start)), "")
    return printable(line.removesuffix("\r").expandtabs(4)), style


def patch_lines(patch: str) -> list[tuple[str, str]]:
    lines = patch.split("\n")[:-1] if patch.endswith("\n") else patch.splitlines()
    return [patch_line(line) for line in lines]
