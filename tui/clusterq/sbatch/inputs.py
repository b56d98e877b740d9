"""What a script takes from whoever submits it: arguments and variables. Told from its text, in any language."""

import math
import re

_COMMENT = r"^\s*#.*"
# The first alternative keeps an apostrophe between double quotes from opening a quote.
_QUOTED = re.compile(r"""("(?:\\.|[^"\\\n])*")|'[^'\n]*'""")
_FUNCTION = r"^\s*(function )?\w+ *\(\) *\{(.*\}$|[\s\S]*?^\s*\})"
_NUMBERED = re.compile(r"\$([1-9])|\$\{([1-9]\d{0,3})")
_ANY_NUMBER = re.compile(r"\$\{?[@*]|\$\{!\w+\}|\b(getopts|shift|sys\.argv|argparse)(?![\w=-])")
_LONG_OPTION = re.compile(r"--[\w-]+")

_READ = re.compile(r"(?<!\\)\$\{?([A-Za-z_]\w*)")
# Slurm, the shell, a login or a module sets these. They differ from one shell to the next, and are no settings.
_OF_THE_SURROUNDINGS = re.compile(
    r"(SLURM|SBATCH|BASH|SSH|XDG|LC|CONDA|CUDA|CLUSTERQ|PMIX?|OMPI|LMOD|TMUX)\w*|\w*PATH|\w*HOME|_"
    r"|USER|LOGNAME|HOSTNAME|PWD|OLDPWD|TMPDIR|SHELL|TERM|DISPLAY|LANG|VIRTUAL_ENV|LD_PRELOAD"
    r"|RANDOM|SECONDS|LINENO|E?UID|PPID|IFS|PIPESTATUS|FUNCNAME|OPTARG|OPTIND|REPLY"
    r"|(LOCAL_|NODE_)?RANK|WORLD_SIZE"
)


def most_arguments(script: bytes | None) -> float:
    """Return how many arguments it reads, which is infinite for "$@" and its like."""
    # In a function, or in awk's program, $1 is no argument of the script's.
    code = re.sub(_FUNCTION, "", _QUOTED.sub(r"\1", _without_comments(script)), flags=re.MULTILINE)
    if _ANY_NUMBER.search(_LONG_OPTION.sub("", code)):
        return math.inf
    return max((int(plain or braced) for plain, braced in _NUMBERED.findall(code)), default=0)


def variables_read(script: bytes | None) -> list[str]:
    """Return the variables that it takes from the environment, as after `LR=1e-4 sbatch train.sh`."""
    code = _QUOTED.sub(r"\1", _without_comments(script))
    given = {name for name in _READ.findall(code) if not _OF_THE_SURROUNDINGS.fullmatch(name)}
    for statement in re.split(r"[;\n]", code):
        given -= _set_by(statement)
    return sorted(given)


def _set_by(statement: str) -> set[str]:
    """Return the variables that get a value of the script's own. LR=${LR:-1e-3} gives none."""
    names = set(re.findall(r"(?<![\w${-])(\w+)\+?=", statement)) - set(_READ.findall(statement))
    for listed in re.findall(r"\b(?:for|read|mapfile|readarray|getopts \S+)\b[ (]+([\w -]+)", statement):
        names.update(listed.split())
    return names


def _without_comments(script: bytes | None) -> str:
    return re.sub(_COMMENT, "", (script or b"").decode(errors="replace"), flags=re.MULTILINE)
