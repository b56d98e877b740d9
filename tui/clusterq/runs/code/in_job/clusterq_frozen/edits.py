"""Changes to shell text that is no file of the copy: a body, a user's own script, or the text of `bash -c`.

Such text may hold a secret, so only its edits are stored, under its checksum.
"""

import hashlib
import json
from typing import List, Tuple

# The span to replace, and the new text.
Edit = Tuple[int, int, str]


def edited(text: str, edits: List[Edit]) -> str:
    """Return the text with the edits. Insertions at one place keep their order."""
    parts, position = [], 0
    for start, end, new in sorted(edits, key=lambda edit: (edit[0], edit[1])):
        parts += [text[position:start], new]
        position = end
    return "".join(parts) + text[position:]


def path_for(tools: str, text: str) -> str:
    checksum = hashlib.sha256(text.rstrip().encode(errors="replace")).hexdigest()
    return f"{tools}/edits/{checksum[:32]}.json"


def as_stored(edits: List[Edit], is_needed: bool) -> bytes:
    """`is_needed` is false for edits that matter only if a frozen file has changed."""
    return json.dumps({"is_needed": is_needed, "edits": edits}).encode()


def prepared(tools: str, text: str, has_changed_files: bool) -> str:
    """Return the text as it is to run, or nothing if it will do as it is."""
    try:
        with open(path_for(tools, text), "rb") as file:
            stored = json.load(file)
    except FileNotFoundError:
        return ""
    return edited(text, stored["edits"]) if stored["is_needed"] or has_changed_files else ""
