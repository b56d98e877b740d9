"""Lists the packages of an environment. The submit and the job both do, so the two lists can be compared."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HEADING = "# clusterq packages 1: "
_END = "# end"


def versions(folders: "list[str]") -> "dict[str, str]":
    """Return each package's version, and its origin if no index supplied it. The first folder wins."""
    found: dict[str, str] = {}
    for folder in folders:
        try:
            names = os.listdir(folder)
        except OSError:
            continue
        for entry in names:
            stem, _, suffix = entry.rpartition(".")
            if suffix in ("dist-info", "egg-info", "egg-link"):
                name, _, version = stem.partition("-")
                origin = _origin(f"{folder}/{entry}")
                found.setdefault(name.lower().replace("_", "-"), version.partition("-py")[0] + origin)
    return dict(sorted(found.items()))


def _direct_url(folder: str) -> "dict[str, Any]":
    try:
        with open(f"{folder}/direct_url.json", "rb") as file:
            import json

            record = json.load(file)
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and isinstance(record.get("url"), str) else {}


def _detail(record: "dict[str, Any]", table: str, key: str) -> "Any":
    details = record.get(table)
    return details.get(key) if isinstance(details, dict) else None


def editable_folder(folder: str) -> str:
    """Return the source of an editable install, given its dist-info folder. It is empty for any other install."""
    record = _direct_url(folder)
    if not _detail(record, "dir_info", "editable"):
        return ""
    from urllib.parse import unquote, urlsplit

    return unquote(urlsplit(str(record["url"])).path)


def _origin(folder: str) -> str:
    record = _direct_url(folder)
    if not record:
        return ""
    # A token may stand before the host, or in the query.
    scheme, separator, rest = record["url"].partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    url = scheme + separator + host.rpartition("@")[2] + slash + path
    commit = _detail(record, "vcs_info", "commit_id")
    if _detail(record, "dir_info", "editable"):
        return f" (editable, {url})"
    return f" ({url}@{commit})" if commit else f" ({url})"


def record(folder: str) -> None:
    """Write this Python's packages into a folder, unless an earlier process of the job has."""
    number = int.from_bytes(os.fsencode(sys.prefix), "big") % 4294967291
    path = f"{folder}/{number:08x}.txt"
    if os.path.exists(path):
        return
    modules = set(sys.modules)
    lines = [_HEADING + sys.prefix, *(f"{name}=={text}" for name, text in versions(sys.path).items()), _END]
    # The program may have modules of its own by the names of those that this has imported.
    for name in set(sys.modules) - modules:
        if name.partition(".")[0] == "json":
            del sys.modules[name]
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        os.makedirs(folder, exist_ok=True)
        with open(draft, "wb") as file:
            file.write("\n".join(lines).encode(errors="replace"))
        os.replace(draft, path)
    except OSError:
        # The job goes on without the record.
        pass


def parse(content: bytes) -> "tuple[str, dict[str, str]] | None":
    """Return the environment and its packages from what `record` wrote, or None if that is damaged."""
    lines = content.decode(errors="replace").split("\n")
    if not lines[0].startswith(_HEADING) or lines[-1] != _END:
        return None
    found = {}
    for line in lines[1:-1]:
        name, _, version = line.partition("==")
        found[name] = version
    return lines[0][len(_HEADING) :], found
