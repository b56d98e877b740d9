"""A patch in colour."""

from clusterq.base.text import printable

_STYLES = (
    ("diff ", "bold"),
    ("+++ ", "bold"),
    ("--- ", "bold"),
    ("@@", "cyan"),
    ("+", "green"),
    ("-", "red"),
)


def patch_lines(patch: str) -> list[tuple[str, str]]:
    """Return each line with its style, and with nothing that could move the cursor."""
    lines = []
    for line in patch.split("\n")[:-1] if patch.endswith("\n") else patch.splitlines():
        style = next((style for start, style in _STYLES if line.startswith(start)), "")
        lines.append((printable(line.removesuffix("\r").expandtabs(4)), style))
    return lines
