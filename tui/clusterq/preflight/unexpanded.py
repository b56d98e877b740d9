"""The check for a `$VARIABLE` that was meant to be expanded. A plan's values are text, so it never will be."""

import os
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from clusterq.base.findings import Finding
from clusterq.plan.model import Plan
from clusterq.plan.storage import plan_values
from clusterq.plan.texts import readers_of, texts_in

_REFERENCE = re.compile(r"(?<![\\$])\$(?:\{([A-Za-z_]\w*)(?::-[^}]*)?}|([A-Za-z_]\w*))", re.ASCII)
# Judging one reads the whole text, and a text with more is data.
_MAX_REFERENCES = 20
OF_THE_JOB = re.compile(
    r"SLURMD?_\w+|CLUSTERQ_\w+|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|CUDA_VISIBLE_DEVICES"
)
# The dynamic linker expands these itself.
_OF_THE_LINKER = ("ORIGIN", "LIB", "PLATFORM")
# These keys hold shell or prose, or are read on their own.
_NOT_READ = ("body", "runtime.setup", "name", "description", "command")
# These give `$` a meaning of their own, or hand their arguments to a shell.
_READS_DOLLARS = ("awk", "gawk", "jq", "sed", "make", "ssh", "parallel", "watch", "envsubst")


def check_variables(plan: Plan, literal: Collection[str] = ()) -> Iterator[Finding]:
    texts = [(key, text) for key, text in texts_in(plan_values(plan)) if key not in _NOT_READ]
    texts += [("command", word) for word in _plain_words(plan.command)]
    reported = set()
    for key, text in texts:
        for match in islice(_REFERENCE.finditer(text), _MAX_REFERENCES):
            if any(match[0] in value for value in literal):
                continue
            # Defaults repeat a path that the user gave once.
            if match[0] not in reported and _was_meant(match, plan):
                reported.add(match[0])
                message = (
                    f"{key} holds {match[0]}, which is never expanded: the job would get that very text."
                )
                yield Finding("unexpanded-variable", "error", message, _fix(key, match))


def _plain_words(command: list[str]) -> Iterator[str]:
    """Yield the words that are not code for an interpreter."""
    for word, reader in zip(command, readers_of(command), strict=True):
        if Path(word).name in _READS_DOLLARS:
            return
        if reader == "plain":
            yield word


def _was_meant(match: re.Match[str], plan: Plan) -> bool:
    """Tell a variable from a dollar sign that belongs to a prompt, a template or a file's name."""
    text, name = match.string, match[1] or match[2]
    before, after = text[: match.start()], text[match.end() :]
    folder = before + match[0] + after.partition("/")[0]
    if name in _OF_THE_LINKER or os.path.lexists(Path(plan.launch.workdir or "", folder)):
        return False
    if OF_THE_JOB.fullmatch(name):
        return True
    is_set = name in os.environ or name in plan.runtime.env
    if re.search(r"[\s;`]", text) and not text.startswith(("/", "-")):
        return is_set and after.startswith("/")
    if is_set:
        return True
    if match[1]:
        # Hydra and its like fill in ${name} themselves, as in dir=${ROOT}/out.
        return name.isupper() and not re.match(r"[+~]*\w[\w.@/]*=", text)
    starts_a_word = not before[-1:].isalnum()
    return starts_a_word and len(name) > 1 and (name.isupper() or after.startswith("/"))


def _fix(key: str, match: re.Match[str]) -> str:
    name = match[1] or match[2]
    if key == "command":
        fix = f"Let a shell in the job expand it, as in -- bash -c 'python train.py \"${name}\"'"
    elif key.startswith("runtime.env."):
        variable = key.removeprefix("runtime.env.")
        fix = f"Set it with --setup 'export {variable}=\"...${name}...\"'"
    elif key in ("resources.output", "resources.error"):
        fix = "Use Slurm's %j, %A, %a, %x or %u"
    else:
        return "Write the value out. If the dollar sign is meant, add --force."
    return f"{fix}, or write the value out. If the dollar sign is meant, add --force."
