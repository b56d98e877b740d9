"""Findings in the form's words. Checks name flags and keys, and the form has fields instead.

The flags come from the table that the command line is built from, so a new one needs nothing here.
"""

import re
from dataclasses import replace
from functools import cache

from clusterq.app.launch.fields import plan_fields
from clusterq.app.launch.form import PlanForm
from clusterq.base.findings import Finding
from clusterq.plan.flags import PANELS
from clusterq.plan.model import WORKLOADS

# What the form has in place of the flags and commands that set no field.
_PHRASES = {
    r"add --force": "submit it all the same",
    r"--dry-run shows": "The script shows",
    r"`clusterq fit` lists (?:the shapes that work|other shapes|the shapes of every partition)": "adopt a shape",
    r"give --model, a command after --, a plan file or --template": "fill in --model or “Command”",
    r"Edit the plan, or give the command after --": "Fill it in",
    r"Words after -- replace the plan's command; give all of it": "“Command” starts with the program",
    r"write -- ": "make “Command” ",
    r"as in (`?)-- ": r"as in \1",
    r"Give it with --set (\S+)=VALUE": r"Fill in \1",
    r"Name a finished quantization with --from JOB": "Give its export's folder in --model",
    r"Leave out either --replace or that (?:--)?(\w+)": r"Submit a second copy, or clear --\1",
    r"With --force, this": "Submitted all the same, this",
    r"Use --follow instead": "Remove it",
    r"drop it with -d ''": "clear it",
    r"--directive=": "",
    r"(--[a-z]+-flag)=": r"\1 ",
}
_TERM = re.compile(
    r"""(?P<kept>`[^`]*`|“[^”]*”|\b(?:ba)?sh\ -c\b)  # Another program's words, or a field's name already.
    | --set\ (?P<set>[\w.]+)=(?P<value>[\w/-]*)
    | (?<![\w/=-])(?P<flag>--[a-z][a-z-]*[a-z]|-[A-Za-z])(?![\w=-])
    | (?<![\w/.-])(?P<key>[a-z_]+\.[a-z_]+)(?:\.\d+)?(?![\w/]|\.\w)""",
    re.VERBOSE,
)
_IN_TOML = {" on": " = true", " off": " = false"}
# The fields that hold other programs' options, which a message may quote.
_FOREIGN_OPTIONS = re.compile(r"command|body|.*(flags|directives|setup)")


@cache
def _flags() -> dict[str, tuple[str, str]]:
    """Return each spelling's key, and for a switch the position that it stands for."""
    flags = {}
    for panel in PANELS.values():
        for flag in panel:
            for spelling in flag.spellings.split():
                on, _, off = spelling.partition("/")
                flags[on] = (flag.key, "" if flag.metavar else " on")
                if off:
                    flags[off] = (flag.key, " off")
    return flags


class FieldWords:
    """Rewords text for one form, and keeps the keys of the fields that it named."""

    def __init__(
        self, form: PlanForm, *, as_keys: bool = False, labels: dict[str, str] | None = None
    ) -> None:
        """`as_keys` is for a plan that is edited as TOML, whose fields are its keys. `labels` are a dialog's own."""
        self.named: set[str] = set()
        self._form, self._as_keys, self._labels = form, as_keys, labels or {}

    def finding(self, finding: Finding) -> Finding:
        quoted = set()
        for key, text in self._form.texts.items():
            if _FOREIGN_OPTIONS.fullmatch(key):
                quoted.update(re.split(r"""[\s='"]+""", text))
        return replace(finding, message=self.text(finding.message, quoted), fix=self.text(finding.fix))

    def text(self, text: str, quoted: set[str] | None = None) -> str:
        """Return the text with fields for flags and keys. The `quoted` flags are the user's own, and stay."""
        for phrase, instead in _PHRASES.items():
            text = re.sub(phrase, instead, text)
        text = _TERM.sub(lambda term: term[0] if term[0] in (quoted or ()) else self._reworded(term), text)
        return text[0].upper() + text[1:] if text.startswith("adopt") else text

    def _reworded(self, term: re.Match[str]) -> str:
        key, after = term["key"], ""
        if term["flag"]:
            key, after = _flags().get(term["flag"], (term["flag"][2:].replace("-", "_"), ""))
        elif term["set"]:
            key, after = term["set"], f" {term['value']}" if term["value"] else " empty"
        key = self._field_key(key) if key else None
        if not key:
            return term[0]
        self.named.add(key)
        if self._as_keys:
            return f"“{key}”{_IN_TOML.get(after, after)}"
        return f"“{self._labels.get(key) or plan_fields()[key].label}”{after}"

    def _field_key(self, key: str) -> str | None:
        """Return the form's key for a dotted or bare one. `--model` is the field of whichever workload it has."""
        fields = plan_fields()
        table, _, name = key.rpartition(".")
        own = f"{self._form.workload}.{name}"
        if table in ("", "quantize") and own in fields:
            return own
        if key in fields or table:
            return key if key in fields else None
        found = [known for known in fields if known.endswith(f".{name}")]
        found.sort(key=lambda known: known.partition(".")[0] in WORKLOADS)
        return found[0] if found else None
