"""The directives: those that sbatch refuses, those that it never sees, and those that mislead."""

import re
from collections import defaultdict
from collections.abc import Iterator
from difflib import get_close_matches

from clusterq.base.findings import Finding, Severity
from clusterq.base.units import parse_duration, slurm_duration
from clusterq.sbatch import placeholders
from clusterq.sbatch.directives import read_header
from clusterq.sbatch.options import SBATCH, SlurmOption
from clusterq.sbatch.script import Script

_COUNT = (r"\+?\d+[kKmM]?", "a whole number")
_SIZE = (r"(?i)\+?\d+([KMGT](i?B)?)?", "a whole number with K, M, G or T, such as 64G")
_FORMS = {
    "nodes": (r"[\d,:kKmM-]*\d[kKmM]?-?", "a count, or a range such as 2-4"),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "cpus-per-task", "cpus-per-gpu"), _COUNT),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), _SIZE),
}
_ENDLESS = ("-1", "infinite", "unlimited")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_FILES = ("output", "error", "input", "chdir")
_LOOKS_LIKE_ONE = re.compile(
    r"(#[ \t]*)?(sbatch|sbtach|sabtch|sbacth|sbath|sbatc|batch)[ \t]+(-.*)", re.IGNORECASE
)


def refused_directives(script: Script) -> Iterator[Finding]:
    unfilled, values = set(), defaultdict(list)
    for option in script.header.options:
        # A name or a comment may be any word.
        if option.name not in ("job-name", "comment"):
            values[option.line].append(option.value or "")
    for number in script.header.lines:
        if found := placeholders.in_directive(script.lines[number - 1], values[number]):
            unfilled.add(number)
            yield Finding(
                "placeholder", "error", f"The placeholder {found} was never filled in.", "Replace it.", number
            )
    for message, fix, line in script.header.mistakes:
        if line not in unfilled:
            yield Finding("invalid-directive", "error", f"sbatch refuses this line: {message}", fix, line)
    for option in script.header.options:
        if option.line in unfilled:
            continue
        if option.known:
            yield from _check_value(option)
        else:
            yield _unknown_option(option)
    for component in script.header.components:
        memory = {option.name: option for option in component if option.name in _MEMORY}
        if len(memory) > 1:
            first, second, *_ = memory.values()
            message = f"sbatch refuses --{first.name} together with --{second.name}."
            yield Finding("invalid-directive", "error", message, "Keep one.", second.line)


def _check_value(option: SlurmOption) -> Iterator[Finding]:
    name, value = option.name, option.value or ""
    pattern, expected = _FORMS.get(name, (r"(?s).*", ""))
    if name in ("time", "time-min") and parse_duration(value) is None and value.lower() not in _ENDLESS:
        expected = "minutes (90), hours:minutes:seconds (1:30:00) or days-hours (2-00)"
        if slurm_duration(value) != value:
            expected = f"{slurm_duration(value)}, since sbatch knows no units"
    elif re.fullmatch(pattern, value):
        expected = ""
    unexpanded = re.search(r"\$[\w{(][\w}]*", value) or (name in _FILES and re.match("~", value))
    instead = "Write the value out, or give it on sbatch's command line."
    if expected:
        fix = f"Directives expand no variables. {instead}" if unexpanded else f"Give {expected}."
        yield Finding("invalid-directive", "error", f"sbatch refuses {option.word}.", fix, option.line)
    elif unexpanded and name != "wrap":
        severity: Severity = "note" if name in ("job-name", "comment") else "warning"
        message = f"sbatch takes {unexpanded[0]} literally: directives are not read by a shell."
        if name in ("output", "error"):
            instead += " In log names, %u is the user, %j the job id and %x its name."
        yield Finding("directive-not-expanded", severity, message, instead, option.line)
    elif value.startswith("=") and name not in _FORMS:
        message = f"The = becomes part of the value, so --{name} is {value}."
        yield Finding(
            "invalid-directive", "warning", message, "After a short option, write a space.", option.line
        )


def _unknown_option(option: SlurmOption) -> Finding:
    if close := get_close_matches(option.name[:60], SBATCH.takes, n=1, cutoff=0.85):
        message = f"sbatch has no option --{option.name}."
        return Finding("unknown-directive", "warning", message, f"Did you mean --{close[0]}?", option.line)
    message = f"--{option.name} is not one of Slurm's own options."
    return Finding("unknown-directive", "note", message, "It needs a plugin at the site.", option.line)


def ignored_directives(script: Script) -> Iterator[Finding]:
    """Find lines that were meant as directives, and that sbatch does not read.

    Only the batch shell's own comments count: a here-document may hold another job's directives.
    """
    comments = {script.code.line(node) for node in script.code.nodes() if node.type == "comment"}
    first_command = script.header.first_command or len(script.lines)
    read = set(script.header.lines)
    for number, line in enumerate(script.lines, start=1):
        is_late = number > first_command
        match = _LOOKS_LIKE_ONE.fullmatch(line.strip())
        if not match or number in read or (is_late and number not in comments):
            continue
        hash_sign, word, options = match.groups("")
        meant = read_header(f"#SBATCH {options}")
        spelled_right = line.lstrip().startswith("#SBATCH")
        # A usage note, as in `# sbatch -N 2 job.sh`, or a real call of sbatch.
        is_about_the_command = word != "SBATCH" and (is_late or hash_sign != "#")
        if not spelled_right and (meant.mistakes or is_about_the_command):
            continue
        if spelled_right and is_late:
            why, fix = (
                f"it comes after the first command, on line {first_command}",
                "Move it above that line.",
            )
        elif spelled_right:
            why, fix = "it is indented", "Start it in the first column."
        else:
            why = f"it starts with {hash_sign + word!r}, not '#SBATCH'"
            fix = "Write #SBATCH, or ##SBATCH if it is meant to be off."
        # Beside a directive that sets the same thing, it is an alternative that was switched off.
        is_alternative = not spelled_right and all(option.name in script.request for option in meant.options)
        severity: Severity = "note" if is_alternative else "warning"
        yield Finding("ignored-directive", severity, f"sbatch ignores this directive: {why}.", fix, number)
    for number, line in enumerate(script.source.preface.split("\n"), start=1):
        if line.startswith("#SBATCH"):
            yield Finding(
                "ignored-directive", "warning", "This directive is above the shebang.", "Move it.", number
            )


def repeated_directives(script: Script) -> Iterator[Finding]:
    for component in script.header.components:
        earlier: dict[str, SlurmOption] = {}
        for option in component:
            old = earlier.get(option.name)
            # Mail types add up.
            if old and old.value != option.value and option.known and option.name != "mail-type":
                message = f"{option.word} replaces {old.word} of line {old.line}."
                yield Finding("repeated-directive", "note", message, "Keep one.", option.line)
            earlier[option.name] = option


def thin_requests(script: Script) -> Iterator[Finding]:
    request = script.request
    if not script.header.lines:
        message = "The script has no #SBATCH lines that sbatch reads, so the job gets the cluster's defaults."
        yield Finding("no-directives", "note", message, "Add them, or give options when you submit.", 1)
        return
    first = script.header.lines[0]
    if "time" not in request:
        message = "Without a time limit the job gets the partition's, and may wait longer to start."
        yield Finding("no-time-limit", "note", message, "Add #SBATCH --time.", first)
    # --exclusive=user and the like still share the node.
    if (
        "exclusive" in request
        and not request.value("exclusive")
        and not any(name in request for name in _MEMORY)
    ):
        message = "--exclusive gives all of a node's CPUs and GPUs, but only the default memory."
        line = request.options["exclusive"].line or first
        yield Finding("exclusive-without-memory", "note", message, "Add #SBATCH --mem=0 for all of it.", line)
    uses_gpus = script.launchers or re.search(r"(?m)^export \w*(NCCL|CUDA)_", script.source.text)
    if uses_gpus and not request.asks_for_gpus and "exclusive" not in request and "constraint" not in request:
        message = "The script seems to use GPUs, and asks for none."
        yield Finding("no-gpu-request", "note", message, "Most sites need --gpus-per-node or --gres.", first)
